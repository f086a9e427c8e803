"""Laying documents out in one row, and in the batches that attention reads."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

WORTH_SHARING = 0.04  # of the tokens; below that, the copies around attention cost more than is saved


def first_positions(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *lengths[:-1]]).cumsum(0)


def first_tokens(lengths: list[int]) -> Tensor:
    """For each token in the row, whether it begins a document."""
    return torch.zeros(sum(lengths), dtype=torch.bool).index_fill_(0, first_positions(lengths), True)


@dataclass
class Group:
    """Neighbouring documents that go through one SDPA call, as a batch of shape [count, length]."""

    count: int
    length: int
    tokens: int
    gather: Tensor | None = None  # [count * length] positions in the group, for documents of unequal length
    real: Tensor | None = None  # [tokens] positions in the padded batch

    def pad(self, x: Tensor) -> Tensor:
        """[tokens, ...] to [count, length, ...]. Padding repeats a document's last token."""
        return (x if self.gather is None else x[self.gather]).unflatten(0, (self.count, self.length))

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.real is None else x.flatten(0, 1)[self.real]


def make_group(lengths: list[int], device: torch.device) -> Group:
    group = Group(len(lengths), max(lengths), sum(lengths))
    if min(lengths) < group.length:
        sizes, steps = torch.tensor(lengths)[:, None], torch.arange(group.length)
        group.gather = (sizes.cumsum(0) - sizes + steps.minimum(sizes - 1)).flatten().to(device, non_blocking=True)
        group.real = (steps < sizes).flatten().nonzero()[:, 0].to(device, non_blocking=True)
    return group


def group_documents(lengths: list[int], device: torch.device, pad: bool | None = None) -> list[Group]:
    """A CPU pays for padding and a GPU for kernel launches, so only on a GPU do lengths within 2x share a call."""
    pad = device.type != "cpu" if pad is None else pad
    return [make_group(list(run), device) for _, run in groupby(lengths, lambda n: (n - 1).bit_length() if pad else n)]


class Pack:
    """Documents in one row. A beginning that several share, such as a system prompt, is in it once.

    In a causal model a token's states depend only on the tokens before it, so they are the same in each document.
    """

    def __init__(self, documents: list[Tensor], device: torch.device) -> None:
        lengths = [len(ids) for ids in documents]
        self.groups = group_documents(lengths, device)
        self._places: Tensor | None = None  # for each of the documents' tokens, its place in the row
        self._firsts: Tensor | None = None  # for each place, the first token that has it
        places, firsts = _prefix_tree(documents)
        if len(firsts) < (1 - WORTH_SHARING) * len(places):
            self._places, self._firsts = (torch.tensor(x).to(device, non_blocking=True) for x in (places, firsts))
        ids, positions = torch.cat(documents), torch.cat([torch.arange(n) for n in lengths])
        self.ids, self.positions = (self.merge(x.to(device, non_blocking=True)) for x in (ids, positions))

    def inputs(self) -> dict[str, Any]:
        """A model's arguments. transformers hands `pack` on to the attention function."""
        return {"input_ids": self.ids[None], "position_ids": self.positions[None], "pack": self}

    def spread(self, x: Tensor) -> Tensor:
        """From one entry per place in the row to one per token of the documents."""
        return x if self._places is None else x.index_select(0, self._places)

    def merge(self, x: Tensor) -> Tensor:
        """The reverse of `spread`."""
        return x if self._firsts is None else x.index_select(0, self._firsts)


def _prefix_tree(documents: list[Tensor]) -> tuple[list[int], list[int]]:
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
