"""A pipeline's text encoder as the teacher, with the proof that its targets give what the pipeline gets from it."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.examples import Example
from stillhouse.engine.precision import DTYPES
from stillhouse.models.modeling_stillhouse import Layer, StillhouseConfig, TextEncoder
from stillhouse.targets.pipeline import calling
from stillhouse.targets.pipeline.observer import (
    NEGATIVE,
    OTHER_NEGATIVE,
    OTHER_PROMPT,
    PROMPT,
    Findings,
    Observer,
    text_first,
)
from stillhouse.targets.shard import Targets
from stillhouse.targets.teacher import Teacher

TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 5e-2}  # of the norm of each tensor that the pipeline returns
PROOF = [(PROMPT, NEGATIVE), (f'A sign that says "open". {OTHER_PROMPT}', OTHER_NEGATIVE), ("a cat", "")]


class PipelineTeacher(Teacher):
    """It is loaded as the pipeline would load it, so that the proof needs no second copy."""

    def __init__(self, folder: Path, observer: Observer, precision: str, device: torch.device, weights: str) -> None:
        self.observer = observer
        outputs, kind = observer.outputs, observer.parts.class_of(observer.component)
        super().__init__(folder, observer.model, precision, device, weights, outputs.layers, outputs.pooled, kind)
        with calling.following(observer.parts), torch.no_grad():
            self._prove()

    def _prove(self) -> None:
        worst = 0.0
        for prompt, negative in PROOF:
            examples = self.observer.examples(prompt, negative)
            targets = [found for (found,) in self.run([[example] for example in examples])]
            with self.computing():
                theirs = self._encode(self.model, prompt, negative)
            dtype = torch.float32 if self.is_widened else DTYPES[self.precision]
            replay = Replay(self.observer.findings, examples, targets, dtype, self.device)
            ours = self._encode(replay, prompt, negative)
            worst = max(worst, self._compare(ours, theirs, prompt))
        console.say(f"Proof: through the pipeline, our targets differ from the teacher's own outputs by {worst:.4%}")

    def _encode(self, encoder: torch.nn.Module, prompt: str, negative: str) -> list[Tensor]:
        observer, narrow = self.observer, self.observer.recorder.narrow
        vars(observer.pipeline)[observer.component] = encoder
        observer.set_width(None)
        try:
            return [x.float().cpu() for x in observer.encode(prompt, negative, self.device)]
        finally:
            vars(observer.pipeline)[observer.component] = observer.recorder
            observer.set_width(narrow)

    def _compare(self, ours: list[Tensor], theirs: list[Tensor], prompt: str) -> float:
        parts, shapes = self.observer.parts, [[list(x.shape) for x in side] for side in (ours, theirs)]
        if shapes[0] != shapes[1]:
            raise calling.cannot_follow(parts, f"encode_prompt returns {shapes[1]}, and {shapes[0]} from our targets")
        worst = 0.0
        for number, (one, other) in enumerate(zip(ours, theirs, strict=True), 1):
            difference = float((one - other).norm() / other.norm().clamp(min=1e-12))
            if not difference <= TOLERANCE[self.precision]:
                raise calling.cannot_follow(
                    parts,
                    f"for {prompt!r}, output {number} of encode_prompt, of shape {list(other.shape)}, differs by "
                    f"{difference:.1%} when our targets replace {self.observer.component}. The pipeline may give it "
                    "more than ids and a mask, or read padding that comes before the text",
                )
            worst = max(worst, difference)
        return worst


class Replay(TextEncoder):
    """Answers the pipeline with stored targets, through the interface that the export has."""

    def __init__(
        self,
        findings: Findings,
        examples: list[Example],
        targets: list[Targets],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.config = StillhouseConfig(teacher=findings.teacher, reading=findings.reading)
        self.dtype, self.device, self._width = dtype, device, findings.width
        self.add_hook_points()
        self._answers = iter(zip(examples, targets, strict=True))

    def states(self, ids: Tensor, mask: Tensor | None) -> dict[Layer, Tensor]:
        outputs, pooled = self.outputs, []
        states = torch.zeros(*ids.shape, self._width)
        for row in range(len(ids)):
            example, targets = next(self._answers)
            order, _ = text_first(None if mask is None else mask[row].bool().cpu(), ids.shape[1])
            if "y" in targets:
                states[row, order[example.positions]] = targets["y"].float()
            if outputs.pooled:
                pooled.append(targets["pooled"])
        found = dict(zip(outputs.layers, states.chunk(len(outputs.layers) or 1, -1), strict=False))
        found |= {outputs.pooled: torch.stack(pooled)} if outputs.pooled else {}
        return {name: x.to(ids.device, self.dtype) for name, x in found.items()}
