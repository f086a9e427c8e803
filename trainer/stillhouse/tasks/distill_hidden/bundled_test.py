"""An encoder's R² on the bundled test prompts, by their kind and by their padded length.

Each is of the prompts' own tokens, and about their own mean. So a template's tokens, which are easy to predict, earn
nothing, and neither does a kind of prompt that lies far from the others.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.examples import Example, Examples, Picked, iterate
from stillhouse.models.modeling_stillhouse import Outputs
from stillhouse.targets.padding import AT_A_LENGTH
from stillhouse.tasks.base import Measure, Metrics
from stillhouse.tasks.distill_hidden.agreement import SUMS
from stillhouse.tasks.distill_hidden.positions import Template
from stillhouse.tasks.main_metric import BUNDLED

BY_LENGTH = "by_padded_length"


@dataclass
class BundledTest:
    examples: Examples
    outputs: Outputs

    @cached_property
    def _kinds(self) -> dict[str, Picked]:
        rows = defaultdict(list)
        for row, example in enumerate(iterate(self.examples)):
            rows[example.kind].append(row)
        return {kind: Picked(self.examples, own) for kind, own in rows.items()}

    @property
    def prompts(self) -> Examples:
        """Each prompt once, as the user gives it by default."""
        kinds = (own for kind, own in self._kinds.items() if not kind.startswith(AT_A_LENGTH))
        return Picked(self.examples, [row for own in kinds for row in own.rows])

    @cached_property
    def template(self) -> Template:
        texts = [example.ids[: self._text_length(example)].tolist() for example in iterate(self.prompts)]
        before, after = _shared_beginning(texts), _shared_beginning([text[::-1] for text in texts])
        return Template(max(before, 1), after)

    def validate(self, measure: Measure, thorough: bool) -> Metrics:
        by_kind, by_length = {}, {}
        for kind, spread in self._spreads.items():
            if not kind.startswith(AT_A_LENGTH):
                by_kind[kind] = 1 - self._error(kind, measure) / spread
            elif thorough:
                by_length[kind.removeprefix(AT_A_LENGTH)] = 1 - self._error(kind, measure) / spread
        val = {BUNDLED: {"r2": fmean(by_kind.values())} | by_kind} if by_kind else {}
        return val | ({BY_LENGTH: by_length} if by_length else {})

    def _error(self, kind: str, measure: Measure) -> float:
        column = SUMS.index("own_error" if self.outputs.layers else "pooled_error")
        return float(measure(self._kinds[kind])[:, column].sum())

    @cached_property
    def _spreads(self) -> dict[str, float]:
        """Each kind's summed squares about its mean. There are none where a template leaves no room for a prompt."""
        targets = (
            (kind, torch.cat(list(map(self._targets, iterate(own)))).float()) for kind, own in self._kinds.items()
        )
        spreads = {kind: float((y - y.mean(0)).square().sum()) for kind, y in targets}
        return {kind: spread for kind, spread in spreads.items() if spread}

    def _targets(self, example: Example) -> Tensor:
        if not self.outputs.layers:
            assert example.pooled is not None
            return example.pooled[None]
        assert example.y is not None
        return example.y[self.template.leaves(example.positions, self._text_length(example))]

    def _text_length(self, example: Example) -> int:
        return self.outputs.text_length(example.ids, example.masked)


def _shared_beginning(texts: list[list[int]]) -> int:
    """How many tokens most of the texts begin with alike. Not all need, since one may be cut short."""
    for place in range(max(map(len, texts), default=0)):
        ids = Counter(text[place] for text in texts if place < len(text))
        if max(ids.values()) <= len(texts) / 2:
            return place
    return max(map(len, texts), default=0)


def figures(val: Metrics) -> dict[str, float]:
    names = {"r2": "R² on the bundled test prompts"}
    return {names.get(kind, f"R² on {_words(kind)}"): r2 for kind, r2 in val.get(BUNDLED, {}).items()}


def report(val: Metrics, start: Metrics) -> None:
    if BUNDLED in val:
        before: dict[str, Any] = start.get(BUNDLED, {})
        rows = [["mean of the kinds" if k == "r2" else _words(k), before.get(k), r2] for k, r2 in val[BUNDLED].items()]
        console.table(["bundled test prompts", "R² of the ridge start", "R² trained"], rows)
    if BY_LENGTH in val:
        rows = [["not at all" if length == "0" else f"to {length} tokens", r2] for length, r2 in val[BY_LENGTH].items()]
        console.table(["a quarter of them, padded", "R² trained"], rows)


def _words(kind: str) -> str:
    return kind.replace("_", " ")
