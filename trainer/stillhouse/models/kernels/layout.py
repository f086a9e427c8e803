"""Arranging a micro-batch's documents into the batches that attention reads, one SDPA call each.

On a CPU padding is the main cost, so only documents of similar length share a batch. On a GPU the number of calls is
the main cost, so short documents share the rows of a single batch, and a mask keeps them apart.
"""

import heapq
import math
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from stillhouse.models.kernels.collated import EXACT, Sizes, moved

LONG_DOCUMENT = 1024  # tokens; a longer document is enough work for one call, and its mask would take too much memory
ALIGNMENT = 8  # CUDA's memory-efficient kernel copies a mask whose rows are not a multiple of this
LITTLE_PADDING = 0.125  # as a fraction of the tokens


@dataclass
class AttentionBatch:
    tokens: Tensor  # [rows, length]: each position's index into the concatenated documents, or -1 for padding
    starts: Tensor | None = None  # [rows, length]: where in its row a position's document starts, if rows are shared
    _masks: dict[tuple[int | None, torch.dtype], Tensor] = field(default_factory=dict)

    def to(self, device: torch.device, non_blocking: bool = True) -> "AttentionBatch":
        """Of `tokens`, only the shape is needed there."""
        return AttentionBatch(self.tokens, moved(self.starts, device))

    def needs_mask(self, window: int | None) -> bool:
        """Without a mask, attention is causal over each whole row."""
        return self.starts is not None or (window is not None and window < self.tokens.shape[1])

    def mask(self, window: int | None, like: Tensor) -> Tensor:
        """The additive mask for the attention scores, [rows or 1, 1, length, length]. All layers share it."""
        if (window, like.dtype) not in self._masks:
            length = self.tokens.shape[1]
            steps = torch.arange(length, device=like.device)
            earliest = (steps - (window or length) + 1)[None]
            if self.starts is not None:
                earliest = earliest.maximum(self.starts)
            hidden = (steps < earliest[:, None, :, None]) | (steps > steps[:, None])
            self._masks[window, like.dtype] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[window, like.dtype]


def lay_out(lengths: list[int], few_calls: bool, sizes: Sizes = EXACT) -> list[AttentionBatch]:
    """Batches that hold each token once. With `few_calls`, all short documents go into one batch."""
    documents = [range(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]
    short = [tokens for tokens in documents if few_calls and len(tokens) <= LONG_DOCUMENT]
    others = [tokens for tokens in documents if not few_calls or len(tokens) > LONG_DOCUMENT]
    batches = [_batch([[tokens] for tokens in similar], sizes) for similar in _by_length(others)]
    if short:
        batches.append(_batch(_rows(short), sizes))
    return batches


def _by_length(documents: list[range]) -> list[list[range]]:
    """Longest first, in groups that need little padding."""
    groups: list[list[range]] = []
    for document in sorted(documents, key=len, reverse=True):
        if groups and len(groups[-1][0]) <= (1 + LITTLE_PADDING) * len(document):
            groups[-1].append(document)
        else:
            groups.append([document])
    return groups


def _rows(documents: list[range]) -> list[list[range]]:
    """The shortest rows that leave little padding, since attention's work grows with the square of their length."""
    tokens, longest = sum(map(len, documents)), max(map(len, documents))
    options = [[[document] for document in documents]]
    for length in (longest, 2 * longest):
        if _positions(options[-1]) <= (1 + LITTLE_PADDING) * tokens:
            break
        options.append(_balance(documents, math.ceil(tokens / length)))
    return min(options, key=_positions)


def _balance(documents: list[range], count: int) -> list[list[range]]:
    """Longest first, each document goes into the shortest of `count` rows."""
    rows: list[list[range]] = [[] for _ in range(count)]
    shortest = [(0, row) for row in range(count)]
    for document in sorted(documents, key=len, reverse=True):
        length, row = shortest[0]
        rows[row].append(document)
        heapq.heapreplace(shortest, (length + len(document), row))
    return rows


def _is_shared(rows: list[list[range]]) -> bool:
    return any(len(row) > 1 for row in rows)


def _length(rows: list[list[range]]) -> int:
    longest = max(sum(map(len, row)) for row in rows)
    if _is_shared(rows):  # shared rows need a mask
        return math.ceil(longest / ALIGNMENT) * ALIGNMENT
    return longest


def _positions(rows: list[list[range]]) -> int:
    return len(rows) * _length(rows)


def _batch(rows: list[list[range]], sizes: Sizes) -> AttentionBatch:
    length = sizes.of(_length(rows))
    rows = rows + [[]] * (sizes.of(len(rows)) - len(rows))
    tokens: list[int] = []
    starts: list[int] = []
    for row in rows:
        used = 0
        for document in row:
            tokens += document
            starts += [used] * len(document)
            used += len(document)
        tokens += [-1] * (length - used)
        starts += [used] * (length - used)
    shape = (len(rows), length)
    return AttentionBatch(
        torch.tensor(tokens).view(shape), torch.tensor(starts).view(shape) if _is_shared(rows) else None
    )
