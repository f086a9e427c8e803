"""An encoder's micro-batch."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from stillhouse.corpus.batching import group_by_length
from stillhouse.corpus.examples import Example, in_one_row
from stillhouse.models.kernels import packing
from stillhouse.models.kernels.collated import EXACT, Collated, Sizes, unless_identity, with_last_repeated, with_zeros
from stillhouse.models.modeling_stillhouse import Bridge, Outputs, Rows, student_inputs
from stillhouse.models.shared_rows import Sharing
from stillhouse.tasks.distill_hidden.positions import Positions


@dataclass(frozen=True)
class EncoderBatch(Collated):
    """N rows have features, M of those have a target, and there are B texts. Padding follows each, with no weight."""

    examples: list[Example]
    positions: Positions  # without the padding; it stays on the host, for the metrics
    features: Tensor | None  # [N, F], if they are cached
    student_calls: list[dict[str, Any]]  # or else the arguments of each of the student's forward passes
    student_rows: Tensor | None  # [N], among the rows of their flattened outputs
    rows: Rows
    scored: Tensor | None  # [M], among the rows
    y: Tensor | None  # [M, D]
    weights: Tensor  # [M]
    last: Tensor | None = None  # [B], the row of each text's last token, if a pooled output is learned
    pooled_rows: Rows | None = None
    pooled: Tensor | None = None  # [B, P]
    text_weights: Tensor | None = None  # [B]


@dataclass
class Collator:
    outputs: Outputs
    with_context: bool
    bridge: Bridge | None
    packed: bool = False  # whether the student reads a batch as one row
    sharing: Sharing | None = None  # or else, how several texts go into each row of a padded one

    def __call__(self, examples: list[Example], sizes: Sizes = EXACT) -> EncoderBatch:
        positions = Positions.of(examples, self.outputs, self.with_context)
        rows, targets = _padded(positions.rows, sizes), sizes.of(len(positions.scored))
        size, features = len(rows.positions), None
        calls: list[dict[str, Any]] = []
        student_rows = None
        if examples[0].features is not None:
            features = with_last_repeated(in_one_row(example.features for example in examples), size)
        else:
            calls, places = self._student_calls(examples, sizes)
            starts = packing.first_positions([len(example.ids) for example in examples])
            tokens = positions.rows.positions + starts.repeat_interleave(torch.tensor(rows.counts))
            output_rows = sum(call["input_ids"].numel() for call in calls)
            student_rows = unless_identity(with_last_repeated(places[tokens], size), output_rows)
        has_y = bool(self.outputs.layers)
        batch = EncoderBatch(
            examples=examples,
            positions=positions,
            features=features,
            student_calls=calls,
            student_rows=student_rows,
            rows=rows,
            scored=unless_identity(with_last_repeated(positions.scored, targets), size),
            y=with_last_repeated(in_one_row(example.y for example in examples), targets) if has_y else None,
            weights=with_zeros(positions.weights, targets),
        )
        return _with_pooled(batch, sizes.of(len(examples))) if self.outputs.pooled else batch

    def _student_calls(self, examples: list[Example], sizes: Sizes) -> tuple[list[dict[str, Any]], Tensor]:
        """Also where each of the examples' tokens is, among the rows of the calls' outputs."""
        if not (self.packed or self.sharing):
            return self._by_length(examples, sizes)
        texts, tokens = self._student_texts(examples)
        masked = [0] * len(texts) if self.bridge else [example.masked for example in examples]
        if self.packed:
            arguments, places = packing.packed(texts, sizes.on_gpu, sizes)
            return [arguments], places[tokens]
        if self.sharing and self.sharing.takes(texts, masked):
            calls, places = self.sharing.calls_for(texts, masked, sizes)
            return calls, places[tokens]
        return self._by_length(examples, sizes)

    def _student_inputs(self, examples: list[Example]) -> tuple[Tensor, Tensor, Tensor]:
        return student_inputs([e.ids for e in examples], [e.masked for e in examples], self.bridge, self.outputs)

    def _student_texts(self, examples: list[Example]) -> tuple[list[Tensor], Tensor]:
        """What the student reads, and which of those tokens each of the examples' tokens gets its features from."""
        ids, mask, cells = self._student_inputs(examples)
        lengths = mask.sum(1).tolist() if self.bridge else [len(example.ids) for example in examples]
        texts = [row[:length] for row, length in zip(ids, lengths, strict=True)]
        return texts, packing.first_positions(lengths)[cells[:, 0]] + cells[:, 1]

    def _by_length(self, examples: list[Example], sizes: Sizes) -> tuple[list[dict[str, Any]], Tensor]:
        """A padded call for each group of lengths."""
        lengths = [len(example.ids) for example in examples]
        calls: list[dict[str, Any]] = []
        by_example: dict[int, Tensor] = {}
        for group in group_by_length(lengths, sum(lengths)):
            ids, mask, cells = self._student_inputs([examples[i] for i in group])
            count, length = sizes.of(len(ids)), sizes.of(ids.shape[1], sizes.longest)
            places = sum(call["input_ids"].numel() for call in calls) + cells[:, 0] * length + cells[:, 1]
            by_example.update(zip(group, places.split([lengths[i] for i in group]), strict=True))
            ids, mask = (with_last_repeated(with_zeros(x, len(x), length), count) for x in (ids, mask))
            calls.append({"input_ids": ids, "attention_mask": mask})
        return calls, torch.cat([by_example[i] for i in range(len(examples))])


def _with_pooled(batch: EncoderBatch, texts: int) -> EncoderBatch:
    pooled = in_one_row(example.pooled[None] for example in batch.examples if example.pooled is not None)
    return replace(
        batch,
        last=with_last_repeated(batch.positions.last, texts),
        pooled_rows=Rows.one_each(texts),
        pooled=with_last_repeated(pooled, texts),
        text_weights=with_zeros(batch.positions.text_weights, texts),
    )


def _padded(rows: Rows, sizes: Sizes) -> Rows:
    """The first tokens are padded too. Each of those gets a row of its own, or its gradient would count twice."""
    count, (texts, length) = len(rows.positions), rows.to_batch.shape
    more_firsts = sizes.of(len(rows.firsts)) - len(rows.firsts)
    size, shape = sizes.of(count + more_firsts), (sizes.of(texts), sizes.of(length))
    assert rows.ids is not None
    return replace(
        rows,
        positions=with_last_repeated(rows.positions, size),
        ids=with_last_repeated(rows.ids, size),
        padding=with_last_repeated(rows.padding, size),
        firsts=torch.cat([rows.firsts, count + torch.arange(more_firsts)]),
        to_batch=with_zeros(rows.to_batch, *shape),
        from_batch=with_last_repeated(rows.from_batch // length * shape[1] + rows.from_batch % length, size),
        visible=with_last_repeated(with_zeros(rows.visible, texts, shape[1]), shape[0]),
    )
