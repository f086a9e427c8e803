"""Laying documents out in one row, and moving between that row and the batches that attention reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.models.kernels.layout import Batch, lay_out

WORTH_SHARING = 0.04  # fraction of tokens saved; below it, the copies around attention cost more than sharing saves


def first_positions(lengths: list[int]) -> Tensor:
    """Where in the row each document begins."""
    return torch.tensor([0, *lengths[:-1]]).cumsum(0)


def first_tokens(lengths: list[int]) -> Tensor:
    """For each token in the row, whether it begins a document."""
    return torch.zeros(sum(lengths), dtype=torch.bool).index_fill_(0, first_positions(lengths), True)


def _select(x: Tensor, index: Tensor | None) -> Tensor:
    """Selects rows, or all if `index` is None. Avoids `x[index]`, whose backward pass sorts the index on CUDA."""
    return x if index is None else x.index_select(0, index)


def _on_device(index: Tensor, size: int, device: torch.device) -> Tensor | None:
    """Moves an index into `size` entries to the device. Returns None if the index is the identity."""
    return None if torch.equal(index, torch.arange(size)) else index.to(device, non_blocking=True)


@dataclass
class Padding:
    """Moves documents between one row and a batch of shape [count, length], padded on the right."""

    count: int
    length: int
    gather: Tensor | None  # [count * length] positions in the row
    real: Tensor | None  # [tokens] positions in the batch

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Padding":
        sizes, steps = torch.tensor(lengths)[:, None], torch.arange(max(lengths))
        gather = (first_positions(lengths)[:, None] + steps.minimum(sizes - 1)).flatten()
        real = (steps < sizes).flatten().nonzero()[:, 0]
        return cls(
            len(lengths), max(lengths), _on_device(gather, len(real), device), _on_device(real, len(gather), device)
        )

    def pad(self, x: Tensor) -> Tensor:
        """[tokens, ...] to [count, length, ...]. Padding repeats a document's last token."""
        return _select(x, self.gather).unflatten(0, (self.count, self.length))

    def unpad(self, x: Tensor) -> Tensor:
        return _select(x.flatten(0, 1), self.real)


class Pack:
    """Documents packed into one row. A prefix that several share, such as a system prompt, is stored once.

    In a causal model a token's states depend only on the tokens before it, so a shared prefix has the same states in
    each document. A "place" is a position in the row, and several of the documents' tokens may have the same place.
    """

    def __init__(self, documents: list[Tensor], device: torch.device) -> None:
        lengths = [len(ids) for ids in documents]
        places, firsts = shared_beginnings(documents)
        self.batches: list[Batch] = lay_out(lengths, few_calls=device.type != "cpu")
        # `tokens` maps each position of the batches to its index among the documents' tokens; `positions` inverts it.
        tokens = torch.cat([batch.tokens.flatten() for batch in self.batches])
        real = (tokens >= 0).nonzero()[:, 0]
        positions = real[tokens[real].argsort()]

        self._places = _on_device(places, len(firsts), device)
        self._to_batches = _on_device(places[tokens.clamp(min=0)], len(firsts), device)
        self._from_batches = _on_device(positions[firsts], len(tokens), device)
        self.ids = torch.cat(documents)[firsts].to(device, non_blocking=True)
        self.positions = torch.cat([torch.arange(n) for n in lengths])[firsts].to(device, non_blocking=True)

    def inputs(self) -> dict[str, "Tensor | Pack"]:
        """The model's keyword arguments. transformers passes `pack` on to the attention function."""
        return {"input_ids": self.ids[None], "position_ids": self.positions[None], "pack": self}

    def spread(self, x: Tensor) -> Tensor:
        """Expands [places, ...] to [tokens, ...], repeating a shared prefix for each document."""
        return _select(x, self._places)

    def to_batches(self, x: Tensor) -> list[Tensor]:
        """From [places, ...] to one [rows, length, ...] for each of `batches`."""
        x = _select(x, self._to_batches)
        shapes = [batch.tokens.shape for batch in self.batches]
        parts = x.split([shape.numel() for shape in shapes]) if len(shapes) > 1 else [x]  # a split's gradient is a copy
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def from_batches(self, parts: list[Tensor]) -> Tensor:
        """The reverse of `to_batches`."""
        flat = [part.flatten(0, 1) for part in parts]
        return _select(torch.cat(flat) if len(flat) > 1 else flat[0], self._from_batches)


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
