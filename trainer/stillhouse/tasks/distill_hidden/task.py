"""A student and an adapter that stand in for the teacher's hidden states."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stillhouse import console
from stillhouse.corpus.examples import Corpus, Example, Examples, Sample, read_all
from stillhouse.corpus.sampler import Share
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.files import stored_json
from stillhouse.models import footprint, loading, locate, overflow, shared_rows, tower, trainable
from stillhouse.models.footprint import Footprint
from stillhouse.models.kernels import attention
from stillhouse.models.kernels.norm import use_lean_norms
from stillhouse.models.modeling_stillhouse import Adapter, AdapterShape, StillhouseEncoder
from stillhouse.node.student_file import StudentFile
from stillhouse.recipe import schema
from stillhouse.stages.embeddings import token_table
from stillhouse.stages.features import Bridged, cache_features
from stillhouse.stages.first_model import check_ids
from stillhouse.stages.prepared import Prepared
from stillhouse.targets.cache import TargetCache
from stillhouse.targets.comfyui import COMFYUI
from stillhouse.targets.consistency import require_encoder_targets
from stillhouse.targets.outputs import findings_of, outputs_of
from stillhouse.tasks import student
from stillhouse.tasks.base import Measure, Metrics, StageCost, Task
from stillhouse.tasks.distill_hidden import agreement, comfyui_file, coverage, judging
from stillhouse.tasks.distill_hidden.adapter import adapter_shapes, default_layers, values_per_token
from stillhouse.tasks.distill_hidden.batch import EncoderBatch
from stillhouse.tasks.distill_hidden.downstream import choice
from stillhouse.tasks.distill_hidden.downstream.use import Downstream
from stillhouse.tasks.distill_hidden.encoder import assemble, save_encoder
from stillhouse.tasks.distill_hidden.learning_rates import lr_scales
from stillhouse.tasks.distill_hidden.module import EncoderLoss
from stillhouse.tasks.distill_hidden.recipe import DistillHiddenRecipe, default_length
from stillhouse.tasks.distill_hidden.start import corpus_for_features, fit_on_all_ranks
from stillhouse.tasks.distill_hidden.tokenizers import bridge_for, guess_tokenizer, other_tokenizer, refuse_foreign_ids
from stillhouse.tasks.distill_hidden.usage import PRECISION, pipeline_precision, report_saving, usage
from stillhouse.tasks.inputs import OTHER_TOKENIZER, Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SAVED_META = ("width", "teacher", "prompts", "mean", "std", "norm_floor")
SAVED_OF_A_PIPELINE = ("pipeline", "groups", "teacher_mode", "events")
# Placeholders for that part of meta.json, so that the module can be built before the teacher has run.
UNKNOWN_TARGETS = {
    "teacher": {"causal": True, "layers": [-1], "depth": 1},
    "prompts": {"padding": "none", "max_len": 0},
    "mean": [0.0],
    "std": [1.0],
    "norm_floor": 1.0,
}
BRIDGED_TOKEN_WIDTH = 256
MOST_TOKENS_PER_TARGET = 16


class DistillHidden(Task):
    Recipe = DistillHiddenRecipe
    higher_is_better, main_metrics = judging.HIGHER_IS_BETTER, judging.MAIN_METRICS
    fits_its_start = True

    recipe: DistillHiddenRecipe
    module: EncoderLoss
    _features: TargetCache | None = None  # the frozen student's, if they are cached

    @classmethod
    def gather_inputs(cls, prepared: Prepared) -> Inputs:
        cache, targets = prepared.cache, prepared.known_of_targets()
        tokenizer = prepared.tokenizer or guess_tokenizer(prepared)
        if cache:
            targets |= {key: cache.meta[key] for key in SAVED_META + (SAVED_OF_A_PIPELINE if prepared.pipeline else ())}
        if cache and COMFYUI in cache.meta["prompts"]:
            targets["empty_rows"] = comfyui_file.empty_rows(prepared.corpus.splits[COMFYUI])
        targets["vocabulary"] = prepared.vocabulary
        targets[OTHER_TOKENIZER] = other_tokenizer(prepared.recipe, tokenizer)
        return Inputs(tokenizer, None, len(tokenizer), targets)

    @classmethod
    def check_saved(cls, inputs: Inputs, path: Path) -> None:
        require_encoder_targets(inputs.targets, path)
        if not inputs.tokenizer:
            raise stored_json.altered(path.parent, "it has no tokenizer")

    def __init__(self, recipe: DistillHiddenRecipe, inputs: Inputs, device: torch.device) -> None:
        super().__init__(recipe, inputs, device)
        if loading.is_quantized(self.config):
            raise UserError(
                f"the weights of {recipe.model.name} are already quantized, "
                "and an encoder is exported with whole ones; name the original model"
            )
        if not self.recipe.adapter.layers:
            self.recipe = self.recipe.updated({"adapter.layers": default_layers(self.config)})
        tower.check_layers(self.recipe.adapter.layers, self.config, "adapter.layers")
        self._targets: dict[str, Any] = UNKNOWN_TARGETS | inputs.targets

    def fitted_defaults(self, recipe: schema.Recipe) -> dict[str, object]:
        self._bridge = bridge_for(recipe, self.inputs, self.config)
        # Where a pipeline drops most positions, or its padding is sampled, a step needs more tokens for its targets.
        sparseness = 2 ** round(math.log2(self.inputs.targets.get("tokens_per_target", 1)))
        self._sparseness = min(sparseness, MOST_TOKENS_PER_TARGET)
        return default_length(recipe, on_a_gpu=self.device.type == "cuda") | {
            "adapter.token_embeddings": BRIDGED_TOKEN_WIDTH if self._bridge else 0,
            "train.batch_tokens": max(recipe.train.batch_tokens * self._sparseness, recipe.data.max_len),
        }

    def read(self, prepared: Prepared) -> Corpus:
        refuse_foreign_ids(self.recipe)
        if not self._bridge:
            check_ids(prepared.corpus, self.config, "the student")
            student.check_context(prepared.corpus, self.config)
            context = loading.context_length(self.config)
            if prepared.pipeline and context and context < self.recipe.data.max_len:
                console.warn(f"the student reads at most {context:,} tokens, so its export will refuse longer prompts")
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
        layers = meta["identity"].get("outputs", meta["teacher"]["layers"])
        return [self.recipe.task, teacher, layers, adapter.mse_weight, adapter.cosine_weight]

    def _shapes(self) -> dict[str, AdapterShape]:
        vocabulary = self._targets.get("vocabulary", self.inputs.vocabulary)
        return adapter_shapes(self.recipe.adapter, self.config, self._targets, vocabulary, self.recipe.data.max_len)

    def footprint(self, dtype: torch.dtype, autocast: bool) -> Footprint:
        trained, only_layers = self.recipe.trains_student, self.recipe.trains_only_layers
        model = footprint.measure(self.config, self.recipe.model, dtype, False, trained, autocast, only_layers)
        model.packs &= self._may_pack
        shapes = self._shapes()
        with torch.device("meta"):
            sizes = [parameter.numel() for shape in shapes.values() for parameter in Adapter(shape).parameters()]
        if self._wants_features:  # then the student is not on the device while the adapter trains
            model.frozen_bytes = 0
        model.frozen_bytes += sum(4 * shape.vocabulary * shape.token_width for shape in shapes.values())
        if overrides := self._overrides_without_downstream:
            downstream = choice.model_bytes(self.recipe, findings_of(self._targets), dtype)
            model.frozen_bytes += downstream
            model.remedies = (
                f"leave out the downstream model, which takes {console.size(downstream)}: {' '.join(overrides)}",
            )
        model.trained += sum(sizes)
        model.largest = max(model.largest, *sizes)
        if autocast and dtype != torch.float32:
            model.copies += dtype.itemsize * sum(sizes)
        if shape := shapes.get("adapter"):
            model.per_prediction = 4 * values_per_token(shape)
        return model

    def stage_costs(self, tokens: int, model: Footprint) -> list[StageCost]:
        if not self._wants_features:
            return []
        weights = model.frozen * DTYPES[self.recipe.train.precision].itemsize
        features = len(self.recipe.adapter.layers) * self.config.get_text_config().hidden_size
        return [StageCost("student's features", 1.2 * weights, 0, 2 * tokens * features)]

    @property
    def _wants_features(self) -> bool:
        return self.recipe.can_cache_features and bool(self.recipe.adapter.cache_features)

    @property
    def _may_pack(self) -> bool:
        """A pack has no attention mask, which a student with another tokenizer never needs."""
        needs_a_mask = outputs_of(self._targets).padding == "masked" and not self._bridge
        return self.recipe.train.packing and not needs_a_mask

    def build(self) -> None:
        recipe = self.recipe
        adapters = {name: Adapter(shape) for name, shape in self._shapes().items()}
        model = self._load_student().eval().requires_grad_(recipe.trains_student)
        self._peft = trainable.add_lora(model, recipe.model.lora) if recipe.model.lora else None
        trainable.freeze_unread(model)
        if recipe.trains_only_layers:
            trainable.freeze_all_but_layers(model)
        self.lr_scales = lr_scales(recipe, model)
        if recipe.train.precision == "fp16":
            overflow.keep_in_fp32(model)
        outputs, targets = outputs_of(self._targets), agreement.TargetStatistics.of(self._targets, self.device)
        self.module = EncoderLoss(
            adapters, model, recipe.trains_student, recipe.adapter, outputs, targets, self._bridge
        )

    def _load_student(self) -> PreTrainedModel:
        spec = self.recipe.model
        dtype = student.weights_dtype(self.recipe, trained=self.recipe.trains_student and not spec.lora)
        if not spec.name:
            return loading.new_tower(self.config, spec.trust_remote_code).to(dtype)
        model = loading.load_tower(locate.fetch_model(spec), spec, dtype)
        loading.require_exportable(model, spec)
        return model

    def set_up(self) -> None:
        attention.install()
        if not self.recipe.trains_student:
            return
        trainable.switch_off_dropout(self.module.tower)  # the ridge start is fitted to its states without any
        collate, model = self.module.collate, self.module.tower
        collate.packed = self._may_pack and tower.enable_packing(model, self.recipe.train.batch_tokens)
        if self.recipe.train.packing and not collate.packed:
            longest = self.corpus.longest * (2 if self._bridge else 1)  # another tokenizer may need more tokens
            collate.sharing = shared_rows.way_to_share(model, longest)
            if not collate.sharing:
                console.say("This student cannot keep prompts apart in a row, so each group of lengths takes a pass")
        use_lean_norms(self.module.tower)

    def recompute_activations(self) -> None:
        if self.recipe.trains_student:
            trainable.recompute_activations(self.module.tower)

    def run_stages(self, prepared: Prepared, ranks: Ranks) -> None:
        recipe, wanted = self.recipe, self.recipe.adapter.cache_features
        if prepared.pipeline:
            precision = pipeline_precision(self._at_its_place(), self._student_fits_fp16)
            self.inputs = replace(self.inputs, targets=self.inputs.targets | {PRECISION: precision})
        if prepared.cache and self._wants_features:
            corpus, layers = (
                corpus_for_features(prepared.cache, self.module.outputs, recipe.adapter),
                recipe.adapter.layers,
            )
            bridged = Bridged(self._bridge, self.module.outputs) if self._bridge else None
            self._features = cache_features(recipe, corpus, layers, self.config, ranks, wanted is True, bridged)
        if self._features:
            self.module.drop_student()
        self.found["adapter.cache_features"] = bool(self._features)

    def _student_fits_fp16(self) -> bool:
        examples = read_all(Sample(self.corpus.splits["train"], 1))
        return overflow.fits_fp16(self.module.tower, lambda: self.module.features(self.module.on_its_device(examples)))

    def initialise(self, ranks: Ranks, dtype: torch.dtype) -> None:
        self.module.eval()
        if not self.corpus.has_bundled_prompts:
            coverage.advise(self.trained_on, self.tokenizer)
        if self.module.adapter and self._cache and (width := self.recipe.adapter.token_embeddings):
            table = token_table(self.recipe, self._cache.meta["identity"], width)
            self.module.adapter.token_table.copy_(table)
        fit_on_all_ranks(self.module, self.recipe, self.mix(), self._sparseness, self._features, ranks, dtype)

    @cached_property
    def _overrides_without_downstream(self) -> list[str]:
        """Empty unless training loads the downstream model. Finding out may read the teacher's config."""
        return choice.overrides_to_leave_out(self.recipe)

    @cached_property
    def _downstream(self) -> Downstream:
        assert self._cache
        return Downstream(self.recipe, self.corpus.splits, self._cache.meta, self.device)

    def collate(self, examples: list[Example]) -> EncoderBatch:
        return self.module.collate(examples, self.sizes)

    def before_step(self, step: int, steps: int) -> None:
        self.phase = int(self._downstream.begin_step(self.module, step, steps))

    @cached_property
    def _tests(self) -> judging.Tests:
        return judging.Tests(self.corpus, self._targets)

    def scored(self) -> list[Examples]:
        return self._tests.around(self.validation_set)

    def validate(self, measure: Measure, ranks: Ranks, thorough: bool = False) -> Metrics:
        val = self._tests.validate(self.module.targets, measure, thorough, self.trained_on)
        val |= agreement.validate(self.corpus.splits, measure, thorough)
        if thorough:
            val |= self._downstream.judge(self.module, measure)
        has_downstream = (thorough and self.recipe.downstream) or self._overrides_without_downstream
        if has_downstream and self.corpus.splits["probe"]:
            val |= self._downstream.decode_probes(self.module, self.tokenizer)
        return val

    def has_regressed(self, start: float, best: float, last: float) -> bool:
        """The downstream phase gives up some R² on purpose, so then the unexplained share must double."""
        if self.phase:
            return 1 + last > 2 * (1 + best)
        return super().has_regressed(start, best, last)

    def draw(self, path: Path) -> Metrics:
        return self._downstream.draw(self.module, path)

    def report(self, val: Metrics, start: Metrics) -> None:
        judging.report(self.recipe, val, start)
        report_saving(self._targets, self.config, self._shapes(), self.recipe.model.trust_remote_code)

    def figures(self, val: Metrics) -> dict[str, float]:
        return judging.figures(self.recipe, val, super().figures(val))

    def export(self, folder: Path) -> None:
        save_encoder(folder, self._encoder(), self.tokenizer, self._at_its_place())

    def for_comfyui(self, dtype: torch.dtype) -> StudentFile:
        return comfyui_file.student_file(self._encoder(), self._at_its_place(), self.recipe.teacher, dtype)

    def _encoder(self) -> StillhouseEncoder:
        model = self._peft.merge_and_unload() if self._peft else self.module.tower
        return assemble(model, self.module.adapters, self._at_its_place(), self._bridge)

    def other_uses(self, run: Path) -> str:
        if COMFYUI not in self._targets["prompts"]:
            return ""
        return f"# For ComfyUI, in a terminal: stillhouse export {console.typed(run)} --comfyui COMFYUI_FOLDER"

    def usage(self, folder: Path) -> str:
        return usage(folder, self._at_its_place())

    def _at_its_place(self) -> dict[str, Any]:
        """What is known of the targets. The recipe says where their pipeline is now, which may have moved."""
        targets, teacher = dict(self.inputs.targets), self.recipe.teacher
        if teacher.pipeline and "pipeline" in targets:
            targets["pipeline"] = targets["pipeline"] | {"name": teacher.pipeline, "revision": teacher.revision}
        return targets


TASK = DistillHidden
