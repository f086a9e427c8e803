"""Laying documents out in one row, and moving between that row and the batches that attention reads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stillhouse.models.kernels.collated import (
    EXACT,
    Collated,
    Sizes,
    select,
    unless_identity,
    with_last_repeated,
    with_zeros,
)
from stillhouse.models.kernels.layout import AttentionBatch, lay_out

WORTH_SHARING = 0.04  # fraction of tokens saved; below it, the copies around attention cost more than sharing saves


def first_positions(lengths: list[int]) -> Tensor:
    """Where in the row each document begins."""
    return torch.tensor([0, *lengths[:-1]]).cumsum(0)


def first_tokens(lengths: list[int]) -> Tensor:
    """For each token in the row, whether it begins a document."""
    return torch.zeros(sum(lengths), dtype=torch.bool).index_fill_(0, first_positions(lengths), True)


@dataclass(frozen=True)
class Pack(Collated):
    """How attention reads documents that are packed into one row.

    A prefix that several share, such as a system prompt, is in the row once: in a causal model a token's states depend
    only on the tokens before it. A "place" is a position in the row, and several tokens may have the same one.
    """

    batches: list[AttentionBatch]
    places: Tensor | None  # of each position of the batches
    positions: Tensor | None  # in the batches, of each place

    def to_batches(self, x: Tensor) -> list[Tensor]:
        """From [places, ...] to one [rows, length, ...] for each of `batches`."""
        x = select(x, self.places)
        shapes = [batch.tokens.shape for batch in self.batches]
        parts = x.split([shape.numel() for shape in shapes]) if len(shapes) > 1 else [x]  # a split's gradient is a copy
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def from_batches(self, parts: list[Tensor]) -> Tensor:
        """The reverse of `to_batches`."""
        flat = [part.flatten(0, 1) for part in parts]
        return select(torch.cat(flat) if len(flat) > 1 else flat[0], self.positions)


class ModelInputs(NamedTuple):
    """On the host."""

    arguments: dict[str, Any]  # the model's; transformers passes a `pack` on to the attention function
    places: Tensor  # where each of the documents' tokens is, among the rows of the flattened output


def packed(documents: list[Tensor], few_calls: bool, sizes: Sizes = EXACT) -> ModelInputs:
    lengths = [len(ids) for ids in documents]
    places, firsts = shared_beginnings(documents)
    batches = lay_out(lengths, few_calls, sizes)
    # `tokens` maps each position of the batches to its index among the documents' tokens; `positions` inverts it.
    tokens = torch.cat([batch.tokens.flatten() for batch in batches])
    real = (tokens >= 0).nonzero()[:, 0]
    positions = real[tokens[real].argsort()]
    firsts = with_last_repeated(firsts, sizes.of(len(firsts), sizes.packed_row))  # nothing reads those places
    pack = Pack(
        batches,
        unless_identity(places[tokens.clamp(min=0)], len(firsts)),
        unless_identity(positions[firsts], len(tokens)),
    )
    ids, steps = torch.cat(documents), torch.cat([torch.arange(length) for length in lengths])
    arguments = {"input_ids": ids[firsts][None], "position_ids": steps[firsts][None], "pack": pack}
    # Without a mask, transformers looks for the documents' ends itself, and waits for the device to do so.
    return ModelInputs(arguments | {"attention_mask": torch.ones(1, len(firsts), dtype=torch.bool)}, places)


def padded(documents: list[Tensor], sizes: Sizes = EXACT) -> ModelInputs:
    """On the right, where causal attention needs no mask."""
    ids, lengths = pad_sequence(documents, batch_first=True), torch.tensor([len(ids) for ids in documents])
    ids = with_zeros(ids, sizes.of(len(ids)), sizes.of(ids.shape[1], sizes.longest))
    is_real = torch.arange(ids.shape[1]) < lengths[:, None]
    return ModelInputs({"input_ids": ids}, is_real.flatten().nonzero()[:, 0])


def shared_beginnings(documents: list[Tensor]) -> tuple[Tensor, Tensor]:
    """For each of the documents' tokens, its place in the row; and for each place, the first token that has it."""
    places, firsts = _prefix_tree(documents)
    if len(firsts) < (1 - WORTH_SHARING) * len(places):
        return torch.tensor(places), torch.tensor(firsts)
    return torch.arange(len(places)), torch.arange(len(places))


def _prefix_tree(documents: list[Tensor]) -> tuple[list[int], list[int]]:
    """Builds a trie of the documents. Each node is one place, and is keyed by (parent node, token id)."""
    nodes: dict[tuple[int, int], int] = {}
    places: list[int] = []
    firsts: list[int] = []
    for ids in documents:
        node = -1
        for token in ids.tolist():
            node = nodes.setdefault((node, token), len(nodes))
            if node == len(firsts):
                firsts.append(len(places))
            places.append(node)
    return places, firsts
