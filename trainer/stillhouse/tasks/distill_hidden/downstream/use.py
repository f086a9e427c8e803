"""When a run turns to the downstream model: in its last steps, in `eval`, and for its probes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stillhouse import console
from stillhouse.corpus.examples import Examples, Sample, read_all
from stillhouse.engine.precision import DTYPES
from stillhouse.targets.outputs import findings_of
from stillhouse.tasks.base import Measure, Metrics
from stillhouse.tasks.distill_hidden.downstream import choice, pictures, verdict
from stillhouse.tasks.distill_hidden.downstream.decoder import Decoder
from stillhouse.tasks.distill_hidden.downstream.denoiser import Denoiser
from stillhouse.tasks.distill_hidden.downstream.model import DownstreamModel
from stillhouse.tasks.distill_hidden.module import EncoderLoss, Phase
from stillhouse.tasks.distill_hidden.recipe import DistillHiddenRecipe

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

JUDGED_PICTURES, DRAWN_PROMPTS = 16, 4


@dataclass
class Downstream:
    recipe: DistillHiddenRecipe
    splits: dict[str, Examples]
    meta: dict[str, Any]  # of the teacher's cache
    device: torch.device
    trains: bool = False  # whether gradients will pass through the model

    @cached_property
    def model(self) -> DownstreamModel:
        """It is loaded when first needed, which may be never."""
        dtype = DTYPES[self.recipe.train.precision]
        choice.model_bytes(self.recipe, findings_of(self.meta), dtype)
        special = read_all(self.splits["special"])
        return choice.load_model(self.recipe, self.meta, special, dtype, self.device, self.trains)

    def begin_step(self, module: EncoderLoss, step: int, steps: int) -> bool:
        """Tells the module whether this step trains through the downstream model, and returns that."""
        if not (options := self.recipe.downstream):
            return False
        self.trains = True
        last = min(steps // 5 if options.steps is None else options.steps, steps)
        if step == 1 and 0 < last < steps:
            console.say(
                f"The last {last:,} steps also run the downstream model. They are slower than the time left assumes"
            )
            if module.outputs.by_pipeline and isinstance(self.model, Denoiser):
                self.model.try_out(self.splits["train"])
        is_late = step > steps - last
        if is_late and not module.phase:
            console.say(f"From step {step:,} on, the loss also has the downstream model's divergence")
        module.phase = Phase(self.model, options.weight, step) if is_late else None
        return is_late

    def judge(self, module: EncoderLoss, measure: Measure) -> Metrics:
        """The downstream model's verdict on the validation prompts, if the recipe asks for one."""
        options, examples = self.recipe.downstream, self.splits["val"]
        if not (options and examples):
            return {}
        count = options.prompts or (JUDGED_PICTURES if module.outputs.by_pipeline else len(examples))
        console.say(f"Running the downstream model on {console.counted(min(count, len(examples)), 'prompt')}")
        module.judge = self.model
        rows = measure(Sample(examples, count))
        module.judge = None
        return {"downstream": verdict.summarise(self.model.metric_names, rows)}

    def decode_probes(self, module: EncoderLoss, tokenizer: PreTrainedTokenizerFast) -> Metrics:
        """What a decoder writes for each probe. A pipeline's probes are drawn instead."""
        if module.outputs.by_pipeline:
            return {}
        assert isinstance(self.model, Decoder)
        probes = read_all(self.splits["probe"])
        states = module.predict(module.on_its_device(probes)).by_example()
        return {"decoded": verdict.decoded(self.model, probes, states, tokenizer, self.recipe.log.probe_tokens)}

    def draw(self, module: EncoderLoss, path: Path) -> Metrics:
        """Pictures of the probes, or else of some validation prompts."""
        examples = read_all(self.splits["probe"] or Sample(self.splits["val"], DRAWN_PROMPTS))
        if not (self.recipe.downstream and examples and isinstance(self.model, Denoiser)):
            return {}
        with torch.no_grad():
            states = module.eval().predict(module.on_its_device(examples)).by_example()
            measured = pictures.draw(self.model, examples, states, path)
        verdict.report_pictures(measured)
        return {"pictures": measured}
