"""Which of a batch's tokens the adapters read, and which of those are scored."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stillhouse.corpus.examples import Example
from stillhouse.models.kernels.packing import first_positions
from stillhouse.models.modeling_stillhouse import Outputs, Rows
from stillhouse.targets.statistics import rows_of


def needed_positions(example: Example, outputs: Outputs, with_context: bool) -> Tensor:
    """Where the student's features are needed: at each target, and at the tokens that those draw on."""
    if example.weights is None:
        return example.positions
    needed, end = example.weights != 0, outputs.text_length(example.ids, example.masked)
    if with_context:
        needed[:end] = True
    if outputs.pooled:
        needed[end - 1] = True
    return needed.nonzero()[:, 0]


class Template(NamedTuple):
    """How many tokens stand before and after a prompt's own. The first is an attention sink, and is never its own."""

    before: int = 1
    after: int = 0

    def leaves(self, positions: Tensor, text_length: Tensor | int) -> Tensor:
        return (positions >= self.before) & (positions < text_length - self.after)


@dataclass
class Positions:
    """The tensors are on the CPU. N rows have features, and M of them have a target."""

    rows: Rows
    scored: Tensor  # [M] indices into the rows
    weights: Tensor  # [M]
    counts: list[int]  # how many targets each text has
    last: Tensor  # [B] the row of each text's last token, if a pooled output is learned
    text_lengths: Tensor  # [B], without the padding

    @classmethod
    def of(cls, examples: list[Example], outputs: Outputs, with_context: bool) -> "Positions":
        positions = [needed_positions(example, outputs, with_context) for example in examples]
        rows = rows_of(examples, positions, outputs)
        by_text = [
            torch.ones(len(own)) if example.weights is None else example.weights[own]
            for example, own in zip(examples, positions, strict=True)
        ]
        weights = torch.cat(by_text)
        scored = weights.nonzero()[:, 0]
        text_rows = torch.stack([own.sum() for own in rows.is_text.split(rows.counts)])
        last = first_positions(rows.counts) + text_rows - 1
        lengths = torch.tensor([outputs.text_length(example.ids, example.masked) for example in examples])
        return cls(rows, scored, weights[scored], [int(own.count_nonzero()) for own in by_text], last, lengths)

    def is_own(self, template: Template) -> Tensor:
        lengths = self.text_lengths.repeat_interleave(torch.tensor(self.counts))
        return template.leaves(self.rows.positions[self.scored], lengths)

    @property
    def is_first(self) -> Tensor:
        return self.rows.positions[self.scored] == 0

    @property
    def is_text(self) -> Tensor:
        return self.rows.is_text[self.scored]

    @property
    def ids(self) -> Tensor:
        assert self.rows.ids is not None
        return self.rows.ids[self.scored]

    @property
    def padding(self) -> Tensor:
        return self.rows.padding[self.scored]

    @property
    def text_weights(self) -> Tensor:
        """[B]: each example's share of the step's total weight."""
        return torch.stack([own.sum() for own in self.weights.split(self.counts)]).clamp(min=1)
