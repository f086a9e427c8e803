"""An encoder's R² on held-out prompts as ComfyUI gives them to it, which may differ from the pipeline's way."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.examples import Example, Examples, Picked, iterate
from stillhouse.models.modeling_stillhouse import Outputs
from stillhouse.targets.comfyui import COMFYUI
from stillhouse.tasks.base import Measure, Metrics
from stillhouse.tasks.distill_hidden.agreement import SUMS
from stillhouse.tasks.distill_hidden.positions import Template

NAMES = {
    "r2": "the prompts' own tokens",
    "all_r2": "all that the denoiser gets",
    "single_r2": "a typical single prompt, as Stillhouse Compare shows it",
}


class Spreads(NamedTuple):
    """Summed squares of the targets about their mean."""

    own: float
    all: float
    each: Tensor  # of each prompt's own tokens, about that prompt's mean


@dataclass
class ComfyuiTest:
    examples: Examples
    outputs: Outputs
    template: Template

    @cached_property
    def prompts(self) -> Examples:
        return Picked(self.examples, [row for row, one in enumerate(iterate(self.examples)) if one.kind == COMFYUI])

    def validate(self, measure: Measure) -> Metrics:
        if not (self.prompts and self._spreads.each.any()):
            return {}
        rows, spreads = measure(self.prompts), self._spreads
        own, everything = (rows[:, SUMS.index(name)] for name in ("own_error", "all_error"))
        single = (1 - own / spreads.each)[spreads.each > 0].median()
        found = [1 - own.sum() / spreads.own, 1 - everything.sum() / spreads.all, single]
        return {COMFYUI: dict(zip(NAMES, map(float, found), strict=True))}

    @cached_property
    def _spreads(self) -> Spreads:
        own, everything = (torch.stack(part) for part in zip(*map(self._moments, iterate(self.prompts)), strict=True))
        return Spreads(float(_spread(own.sum(0))), float(_spread(everything.sum(0))), _spread(own))

    def _moments(self, example: Example) -> tuple[Tensor, Tensor]:
        """Of its own tokens and of all: each channel's count, sum and sum of squares, [3, D]."""
        assert example.y is not None
        assert example.weights is not None
        y, weights = example.y.double(), example.weights[example.positions].double()
        is_own = self.template.leaves(example.positions, self.outputs.text_length(example.ids, example.masked))
        powers = torch.stack([torch.ones_like(y), y, y.square()])
        return (weights * is_own) @ powers, weights @ powers


def _spread(moments: Tensor) -> Tensor:
    count, total, squares = moments.unbind(-2)
    return (squares - total.square() / count.clamp(min=1)).sum(-1)


def figures(val: Metrics) -> dict[str, float]:
    return {f"R² in ComfyUI, on {NAMES[name]}": r2 for name, r2 in val.get(COMFYUI, {}).items()}


def report(val: Metrics, start: Metrics) -> None:
    if COMFYUI in val:
        rows = [[NAMES[name], start.get(COMFYUI, {}).get(name), r2] for name, r2 in val[COMFYUI].items()]
        console.table(["as ComfyUI reads them", "R² of the ridge start", "R² trained"], rows)
