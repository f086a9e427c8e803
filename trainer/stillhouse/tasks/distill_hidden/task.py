"""A student and an adapter that stand in for the teacher's hidden states."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from stillhouse import console, storage
from stillhouse.corpus.examples import Corpus, Example, in_one_row
from stillhouse.corpus.sampler import Sampler, Share
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.models import footprint, loading, locate, tower, trainable
from stillhouse.models.footprint import Footprint
from stillhouse.models.kernels import attention
from stillhouse.models.kernels.norm import use_lean_norms
from stillhouse.models.tokenizer import PromptFormat, load_tokenizer
from stillhouse.stages.features import cache_features
from stillhouse.stages.prepared import Prepared
from stillhouse.stages.tokens import check_ids
from stillhouse.targets.cache import TargetCache
from stillhouse.tasks import student
from stillhouse.tasks.base import Measure, Metrics, StageCost, Task
from stillhouse.tasks.distill_hidden import agreement
from stillhouse.tasks.distill_hidden.adapter import Adapter, AdapterShape, student_layers
from stillhouse.tasks.distill_hidden.encoder import Encoder
from stillhouse.tasks.distill_hidden.module import EncoderLoss
from stillhouse.tasks.distill_hidden.recipe import DistillHiddenRecipe
from stillhouse.tasks.distill_hidden.ridge import VERSION, fit_ridge, fitted_tensors
from stillhouse.tasks.inputs import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

KEPT_META = ("width", "teacher", "prompts", "mean", "std", "norm_floor")
# Placeholders for that part of meta.json, so that the module can be built before the teacher has run.
UNKNOWN_TARGETS = {"teacher": {"causal": True}, "mean": [0.0], "std": [1.0], "norm_floor": 1.0}
RIDGE_BATCH_TOKENS = 2048
# The linear maps start at their optimum, and the MLP's learning rate would shake them out of it.
LINEAR_LR_SCALE = 0.1


class DistillHidden(Task):
    Recipe = DistillHiddenRecipe
    higher_is_better = ("r2", "cosine", "centred_cosine", "first_cosine")
    fits_its_start = True

    recipe: DistillHiddenRecipe
    module: EncoderLoss
    _features: TargetCache | None = None  # the frozen student's, if they are cached

    @classmethod
    def gather_inputs(cls, prepared: Prepared) -> Inputs:
        cache, targets = prepared.cache, {"width": prepared.teacher_width}
        tokenizer = prepared.tokenizer or _guess_tokenizer(prepared)
        if cache:
            targets = {key: cache.meta[key] for key in KEPT_META}
        return Inputs(tokenizer, None, len(tokenizer), targets)

    def __init__(self, recipe: DistillHiddenRecipe, inputs: Inputs, device: torch.device) -> None:
        super().__init__(recipe, inputs, device)
        if loading.is_quantized(self.config):
            raise UserError(
                f"the weights of {recipe.model.name} are already quantized, "
                "and an encoder is exported with whole ones; name the original model"
            )
        layers = student_layers(recipe.adapter, self.config)
        tower.check_layers(layers, self.config, "adapter.layers")
        self.recipe = recipe.updated({"adapter.layers": layers})
        self.lr_scales = {"adapter.linear": LINEAR_LR_SCALE, "student.": recipe.adapter.student_lr_scale}
        self._targets: dict[str, Any] = UNKNOWN_TARGETS | inputs.targets

    def read(self, prepared: Prepared) -> Corpus:
        ours = student.own_tokenizer(self.recipe)
        if ours and (difference := student.vocabulary_difference(self.tokenizer, ours)):
            raise student.refuse_vocabulary(self.recipe, difference)
        check_ids(prepared.corpus, self.config, "the student")
        student.check_context(prepared.corpus, self.config)
        self._cache = prepared.cache
        return prepared.cache.corpus(self._with_features) if prepared.cache else prepared.corpus

    def _with_features(self, index: int, example: Example) -> Example:
        return replace(example, features=self._features[index].y) if self._features else example

    def mix(self) -> list[Share]:
        """The empty and negative prompts are a part of their own, at `data.special_rate` of the examples."""
        mix, special, rate = super().mix(), self.corpus.splits["special"], self.recipe.data.special_rate
        if not (special and rate):
            return mix
        examples = len(self.corpus.splits["train"]) * rate / (1 - rate)
        mean_size = sum(map(special.size, range(len(special)))) / len(special)
        return [*mix, Share(special, range(len(special)), examples * mean_size)]

    def loss_settings(self) -> list[object]:
        assert self._cache
        meta, adapter = self._cache.meta, self.recipe.adapter
        teacher = meta["identity"].get("weights") or meta["fingerprint"]
        return [self.recipe.task, teacher, meta["teacher"]["layers"], adapter.mse_weight, adapter.cosine_weight]

    def _adapter_shape(self) -> AdapterShape:
        width, causal = self._targets["width"], self._targets["teacher"]["causal"]
        return AdapterShape.of(self.recipe.adapter, self.config, width, causal, self.recipe.data.max_len)

    def footprint(self, dtype: torch.dtype, autocast: bool) -> Footprint:
        model = footprint.measure(self.config, self.recipe.model, dtype, False, self.recipe.trains_student, autocast)
        shape = self._adapter_shape()
        with torch.device("meta"):
            sizes = [parameter.numel() for parameter in Adapter(shape).parameters()]
        if self._wants_features:  # then the student is not on the device while the adapter trains
            model.frozen_bytes = 0
        model.trained += sum(sizes)
        model.largest = max(model.largest, *sizes)
        if autocast and dtype != torch.float32:
            model.copies += dtype.itemsize * sum(sizes)
        model.per_token += 4 * shape.values_per_token
        model.per_token_checkpointed += 4 * shape.values_per_token
        return model

    def stage_costs(self, tokens: int, model: Footprint) -> list[StageCost]:
        if not self._wants_features:
            return []
        weights = model.frozen * DTYPES[self.recipe.train.precision].itemsize
        return [StageCost("student's features", 1.2 * weights, 0, 2 * tokens * self._adapter_shape().features)]

    @property
    def _wants_features(self) -> bool:
        return self.recipe.can_cache_features and bool(self.recipe.adapter.cache_features)

    def build(self) -> None:
        recipe = self.recipe
        adapter = Adapter(self._adapter_shape())
        model = self._load_student().eval().requires_grad_(recipe.trains_student)
        self._peft = trainable.add_lora(model, recipe.model.lora) if recipe.model.lora else None
        trainable.freeze_unread(model)
        targets = agreement.Targets.of(self._targets, self.device)
        self.module = EncoderLoss(adapter, model, recipe.trains_student, recipe.adapter, targets)

    def _load_student(self) -> PreTrainedModel:
        spec = self.recipe.model
        dtype = student.weights_dtype(self.recipe, trained=self.recipe.adapter.train_student and not spec.lora)
        if not spec.name:
            return loading.new_tower(self.config, spec.trust_remote_code).to(dtype)
        model = loading.load_tower(locate.fetch_model(spec), spec, dtype)
        loading.require_exportable(model, spec)
        return model

    def set_up(self) -> None:
        attention.install()
        if self.recipe.trains_student:
            use_lean_norms(self.module.tower)

    def recompute_activations(self) -> None:
        if self.recipe.trains_student:
            trainable.recompute_activations(self.module.tower)

    def run_stages(self, prepared: Prepared, ranks: Ranks) -> dict[str, object]:
        recipe, wanted = self.recipe, self.recipe.adapter.cache_features
        if prepared.cache and self._wants_features:
            layers = recipe.adapter.layers
            self._features = cache_features(recipe, prepared.cache, layers, self.config, ranks, insist=wanted is True)
        if self._features:
            self.module.drop_student()
        return {"adapter.cache_features": bool(self._features)}

    def initialise(self, ranks: Ranks, dtype: torch.dtype) -> None:
        self.module.eval()
        # A card may have no room for a student's fp32 weights, if the back end will hold them in 16 bits.
        rounded = dtype if self.device.type == "cuda" and dtype != torch.float32 else None
        with ranks.together("fitting the ridge start"), self.module.visiting(self.device, rounded):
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

    def validate(self, measure: Measure, ranks: Ranks, thorough: bool = False) -> Metrics:
        return agreement.validate(self.corpus.splits, measure, thorough)

    def report(self, val: Metrics, start: Metrics) -> None:
        agreement.report(val, start)

    def export(self, folder: Path) -> None:
        model = self._peft.merge_and_unload() if self._peft else self.module.tower
        prompts = PromptFormat(self.tokenizer, **self._targets["prompts"])
        Encoder(model, self.module.adapter, prompts, self._targets["teacher"]).save(folder)

    def usage(self, folder: Path) -> str:
        return (
            f'from stillhouse import load_encoder\nencoder = load_encoder("{folder}")\n'
            'states = encoder.encode(["a red kite over the harbour"])  # one [tokens, '
            f"{self.inputs.targets['width']}] tensor per text"
        )


def _guess_tokenizer(prepared: Prepared) -> PreTrainedTokenizerFast:
    """For a `.pt` cache that has none: the teacher's if it is on this disk, and else the student's."""
    teacher, cache = prepared.recipe.teacher, prepared.cache
    assert cache  # tokens that we made come with their tokenizer
    if place := locate.local_tokenizer(teacher):
        return load_tokenizer(place, trust_remote_code=teacher.trust_remote_code)
    if not (tokenizer := student.own_tokenizer(prepared.recipe)):
        raise UserError(f"neither {cache.folder} nor the student has a tokenizer; set model.tokenizer to the teacher's")
    example = cache[0]
    shared_ids = set(tokenizer(example.text).input_ids) & set(example.ids.tolist())
    if not shared_ids and not cache.meta["prompts"]["template"]:
        console.warn(
            f"{cache.folder} has no tokenizer, and the student's gives other ids for its first prompt; "
            "are they of one family?"
        )
    return tokenizer


TASK = DistillHidden
