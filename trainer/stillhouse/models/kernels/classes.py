"""Pooling a vocabulary's logits into the classes that it shares with another vocabulary."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

EMPTY = 30.0  # how far the logit of a class with no tokens lies below the largest


@dataclass(frozen=True)
class Classes:
    """Each shared token is a class. Two groups follow: the end tokens, and the rest."""

    order: Tensor  # [V], the token ids in the order of their classes
    places: Tensor  # [V], where each id stands in `order`
    sizes: tuple[int, int, int]  # how many tokens are shared, end an answer, and remain

    @classmethod
    def of(cls, shared: list[int], ends: list[int], vocabulary: int) -> Self:
        rest = sorted(set(range(vocabulary)) - {*shared, *ends})
        order = torch.tensor([*shared, *ends, *rest])
        return cls(order, order.argsort(), (len(shared), len(ends), len(rest)))

    def to(self, device: torch.device) -> Self:
        return replace(self, order=self.order.to(device), places=self.places.to(device))

    @property
    def groups(self) -> range:
        return range(self.sizes[0], self.sizes[0] + 2)

    def of_tokens(self) -> Tensor:
        """Each id's class [V]."""
        shared, ends, _ = self.sizes
        return self.places.clamp(max=shared) + (self.places >= shared + ends)

    def pool(self, logits: Tensor) -> Tensor:
        """The classes' logits, from the tokens' [n, V]."""
        shared, *groups = logits.index_select(1, self.order).split(self.sizes, 1)
        pooled = [
            group.logsumexp(1, keepdim=True) if group.shape[1] else logits.amax(1, keepdim=True) - EMPTY
            for group in groups
        ]
        return torch.cat([shared, *pooled], 1)

    def spread(self, gradient: Tensor, logits: Tensor) -> Tensor:
        """The gradient with respect to the tokens' logits, from that with respect to `pool(logits)`."""
        shared, ends, _ = self.sizes
        groups = (logits.index_select(1, ids) for ids in (self.order[shared:][:ends], self.order[shared + ends :]))
        parts = [
            group.softmax(1) * gradient[:, column, None] for group, column in zip(groups, self.groups, strict=True)
        ]
        return torch.cat([gradient[:, :shared], *parts], 1).index_select(1, self.places)
