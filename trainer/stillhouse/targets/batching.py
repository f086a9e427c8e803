"""How the teacher reads a shard's examples. It is settled once, and kept in the cache's plan."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.corpus.batching import group_by_length

# A packed batch's examples have at most so many times its budget of tokens. A large batch has less memory to spare.
MOST_SHARING, MOST_SHARING_IF_LARGE = 8, 2


@dataclass
class Batching:
    tokens: int
    size: int | None
    tight: bool  # whether padding is kept small, at the price of more batches
    packed: bool = False
    boundary: int | None = None  # examples of more tokens than this never share a batch with the others
    widened: bool = False  # whether fp16's activations are held in fp32

    def groups(self, inputs: list[Tensor]) -> list[list[int]]:
        """The indices of each batch, from the longest example to the shortest."""
        sides: dict[bool, list[int]] = {}
        for i, ids in enumerate(inputs):
            sides.setdefault(self.boundary is not None and len(ids) > self.boundary, []).append(i)
        return [[side[i] for i in group] for side in sides.values() for group in self._cut([inputs[i] for i in side])]

    def _cut(self, inputs: list[Tensor]) -> list[list[int]]:
        if not self.packed:
            return group_by_length(list(map(len, inputs)), self.tokens, self.size, self.tight)
        # A packed row has a beginning that all share only once. Attention still sees it once for each example.
        shared, most = _shared_beginning(inputs), MOST_SHARING if self.tight else MOST_SHARING_IF_LARGE
        groups: list[list[int]] = []
        room = 0
        for i in sorted(range(len(inputs)), key=lambda i: -len(inputs[i])):
            size = max(len(inputs[i]) - shared, len(inputs[i]) // most, 1)
            if size > room or len(groups[-1]) == self.size:
                groups.append([])
                room = self.tokens
            groups[-1].append(i)
            room -= size
        return groups


def _shared_beginning(inputs: list[Tensor]) -> int:
    shortest = min(map(len, inputs))
    starts = torch.stack([ids[:shortest] for ids in inputs])
    return int((starts == starts[0]).all(0).cumprod(0).sum())
