"""`distill_hidden`: a student and an adapter that stand in for the teacher's hidden states."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from stillhouse import console, storage
from stillhouse.corpus.examples import Corpus, in_one_row
from stillhouse.corpus.sampler import Sampler, Share
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.models import attention, loading, locate, tower, trainable
from stillhouse.models.adapter import Adapter, AdapterShape, student_layers
from stillhouse.models.encoder import Encoder
from stillhouse.models.ridge import VERSION, fit_ridge, fitted_tensors
from stillhouse.models.tokenizer import PromptFormat, load_tokenizer
from stillhouse.recipe import Recipe
from stillhouse.targets.cache import TargetCache
from stillhouse.tasks import agreement, student
from stillhouse.tasks.base import Measure, Task
from stillhouse.tasks.features import can_cache_features, open_features
from stillhouse.tasks.kept import Kept
from stillhouse.tasks.stand_in import StandIn
from stillhouse.tasks.teaching import open_targets
from stillhouse.tasks.tokens import Tokens, check_ids

KEPT_META = ("width", "teacher", "prompts", "mean", "std", "norm_floor")
RIDGE_BATCH_TOKENS = 2048
# The linear maps start at their optimum, and the MLP's learning rate would shake them out of it.
LINEAR_LR_SCALE = 0.1


class DistillHidden(Task):
    module: StandIn

    def __init__(self, recipe: Recipe, device: torch.device, kept: Kept | None = None) -> None:
        super().__init__(recipe, device, kept)
        self.lr_scales = {"adapter.linear": LINEAR_LR_SCALE, "student.": recipe.adapter.student_lr_scale}
        self._features: TargetCache | None = None
        self._peft: Any = None

    @cached_property
    def cache(self) -> TargetCache:
        return open_targets(self.recipe, self.device, self._rehearse)

    def _rehearse(self, tokens: Tokens) -> None:
        """Makes every check that needs no teacher."""
        config = self._check_student(tokens.tokenizer, tokens.corpus)
        can_cache_features(self.recipe)
        self.before_teacher(tokens, config)
        model = self._load_student(config, torch.bfloat16)
        if self.recipe.trains_student and self.recipe.train.gradient_checkpointing is True:
            trainable.recompute_activations(model)

    @cached_property
    def targets(self) -> dict[str, Any]:
        """What the adapter and the export need to know of the teacher's targets."""
        return self.kept.targets if self.kept else {key: self.cache.meta[key] for key in KEPT_META}

    def keep(self) -> Kept:
        return Kept(self.tokenizer, None, self.config.get_text_config().vocab_size, self.targets)

    def loss_settings(self) -> list[Any]:
        adapter = self.recipe.adapter
        teacher = self.cache.meta["identity"].get("weights") or self.cache.meta["fingerprint"]
        return [self.recipe.task, teacher, self.targets["teacher"]["layers"], adapter.mse_weight, adapter.cosine_weight]

    @cached_property
    def tokenizer(self) -> Any:
        """The teacher's. A `.pt` cache seldom brings it."""
        if self.kept:
            return self.kept.tokenizer
        teacher = self.recipe.teacher
        if place := self.cache.tokenizer_folder or locate.local_tokenizer(teacher):
            return load_tokenizer(place, trust_remote_code=teacher.trust_remote_code)
        if not (tokenizer := self.own_tokenizer):
            raise UserError(
                f"neither {self.cache.folder} nor the student has a tokenizer; set model.tokenizer to the teacher's"
            )
        example = self.cache[0]
        shared_ids = set(tokenizer(example.text).input_ids) & set(example.ids.tolist())
        if not shared_ids and not self.cache.meta["prompts"]["template"]:
            console.warn(
                f"{self.cache.folder} has no tokenizer, and the student's gives other ids for its first prompt; "
                "are they of one family?"
            )
        return tokenizer

    def _check_student(self, tokenizer: Any, corpus: Corpus) -> Any:
        """Returns its config."""
        ours = self.own_tokenizer
        config = student.student_config(self.recipe, tokenizer, len(tokenizer))
        if ours and (difference := student.vocabulary_difference(tokenizer, ours)):
            raise student.refuse_vocabulary(self.recipe, difference)
        check_ids(corpus, config, "the student")
        student.check_context(corpus, config)
        self.recipe.adapter.layers = student_layers(self.recipe.adapter, config)
        tower.check_layers(self.recipe.adapter.layers, config, "adapter.layers")
        return config

    @cached_property
    def corpus(self) -> Corpus:
        corpus = self.cache.corpus(
            lambda i, example: replace(example, features=self._features[i].y) if self._features else example
        )
        self._check_student(self.tokenizer, corpus)
        return corpus

    @cached_property
    def config(self) -> Any:
        return student.student_config(self.recipe, self.tokenizer, len(self.tokenizer))

    @property
    def teacher_width(self) -> int:
        return self.targets["width"]

    def mix(self) -> list[Share]:
        mix, special, rate = super().mix(), self.corpus.splits["special"], self.recipe.data.special_rate
        if not (special and rate):
            return mix
        examples = len(self.corpus.splits["train"]) * rate / (1 - rate)
        mean_size = sum(map(special.size, range(len(special)))) / len(special)
        return [*mix, Share(special, range(len(special)), examples * mean_size)]

    def _load_student(self, config: Any, dtype: torch.dtype) -> Any:
        spec = self.recipe.model
        if not spec.name:
            return loading.new_tower(config, spec.trust_remote_code).to(dtype)
        model = loading.load_tower(locate.fetch_model(spec), spec, dtype)
        loading.require_exportable(model, spec)
        return model

    def build(self) -> None:
        recipe, meta, settings = self.recipe, self.targets, self.recipe.adapter
        causal = meta["teacher"]["causal"]
        adapter = Adapter(AdapterShape.of(settings, self.config, meta["width"], causal, recipe.data.max_len))
        dtype = student.weights_dtype(recipe, trained=settings.train_student and not recipe.model.lora)
        model = self._load_student(self.config, dtype).eval().requires_grad_(recipe.trains_student)
        self._peft = trainable.add_lora(model, recipe.model.lora) if recipe.model.lora else None
        trainable.freeze_unread(model)
        self.module = StandIn(adapter, model, recipe.trains_student, settings, agreement.Targets.of(meta, self.device))

    def get_ready(self, ranks: Ranks) -> None:
        attention.install()
        if self.recipe.trains_student:
            trainable.set_up_training(self.module.tower, self.recipe.train.gradient_checkpointing is True)
        self._features = open_features(self.recipe, self.cache, self.config, self.model_fingerprint, ranks)
        if self._features:
            self.module.drop_student()
        elif not self.recipe.trains_student:
            self.module.tower.to(self.device)

    def recompute_activations(self) -> None:
        trainable.recompute_activations(self.module.tower)

    def initialise(self, ranks: Ranks) -> None:
        self.module.eval()
        # Under ZeRO a trained student runs in 16 bits, and the card may have no room for its fp32 weights.
        dtype = DTYPES[self.recipe.train.precision] if ranks.deepspeed and self.device.type == "cuda" else None
        with ranks.together("fitting the ridge start"), self.module.visiting(self.device, dtype):
            if ranks.main and self._features and os.access(self.recipe.cache_dir, os.W_OK):
                self._reuse_ridge(self._features)
            elif ranks.main:
                self._fit_ridge()
        for tensor in self.module.adapter.state_dict().values():
            ranks.copy_from_main(tensor)

    def _fit_ridge(self) -> None:
        console.say("Fitting the ridge start")
        fit_ridge(self.module.adapter, self._ridge_sample())

    def _reuse_ridge(self, features: TargetCache) -> None:
        """Runs that draw the same sample of the same features share one fit."""
        recipe, adapter = self.recipe, self.module.adapter
        sample = [recipe.seed, recipe.adapter.ridge_tokens, [share.tokens for share in self.mix()]]
        folder = Path(recipe.cache_dir, f"ridge-{storage.fingerprint([VERSION, features.meta['fingerprint'], sample])}")
        with storage.build_once(folder) as missing:
            if missing:
                self._fit_ridge()
                with storage.atomic(folder, folder=True) as draft:
                    save_file(fitted_tensors(adapter), draft / "start.safetensors")
                    storage.seal(draft)
        adapter.load_state_dict(load_file(folder / "start.safetensors"), strict=False)

    def _ridge_sample(self) -> Iterator[tuple[Tensor, Tensor, list[int]]]:
        room = self.recipe.adapter.ridge_tokens
        sampler = Sampler(self.mix(), min(RIDGE_BATCH_TOKENS, room), self.recipe.seed, epochs=1)
        while room > 0 and (examples := [draw.read() for draw in sampler.next_step()]):
            lengths = [len(example.ids) for example in examples]
            room -= sum(lengths)
            targets = in_one_row((example.y for example in examples), torch.device("cpu"))
            yield self.module.features(examples), targets, lengths

    def validate(self, measure: Measure, ranks: Ranks, thorough: bool = False) -> dict[str, Any]:
        return agreement.validate(self.corpus.splits, measure, thorough)

    def report(self, val: dict[str, Any], start: dict[str, Any]) -> None:
        agreement.report(val, start)

    def export(self, folder: Path) -> None:
        model = self._peft.merge_and_unload() if self._peft else self.module.tower
        prompts = PromptFormat(self.tokenizer, **self.targets["prompts"])
        Encoder(model, self.module.adapter, prompts, self.targets["teacher"]).save(folder)

    def usage(self, folder: Path) -> str:
        return (
            f'from stillhouse import load_encoder\nencoder = load_encoder("{folder}")\n'
            'states = encoder.encode(["a red kite over the harbour"])  # one [tokens, '
            f"{self.teacher_width}] tensor per text"
        )
