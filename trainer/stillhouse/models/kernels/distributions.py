"""A teacher's next-token distributions for some tokens, whole or sampled, and a student's divergence from them."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from stillhouse.models.kernels import compiling
from stillhouse.models.kernels.classes import Classes

NEVER = -1e4  # a log-probability that is finite, so that no product with it is NaN


class Distributions(Protocol):
    """Column i is the student's token i, or with two vocabularies the class i that both have."""

    def divergence(self, kind: str, temperature: float, log_q: Tensor) -> tuple[Tensor, Tensor]:
        """The divergence of q [n, 1], and its gradient with respect to q's logits [n, C]. It overwrites `log_q`."""

    def likeliest(self) -> Tensor:
        """Each row's likeliest column [n]."""


def softened(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


@dataclass
class Exact:
    logits: Tensor  # [n, V]
    classes: Classes | None = None

    def _pooled(self, temperature: float) -> Tensor:
        logits = softened(self.logits, temperature)
        return self.classes.pool(logits) if self.classes else logits

    def divergence(self, kind: str, temperature: float, log_q: Tensor) -> tuple[Tensor, Tensor]:
        return _divergence(kind, self._pooled(temperature).log_softmax(1), log_q)

    def likeliest(self) -> Tensor:
        return self._pooled(1).argmax(1)


@dataclass
class Sampled:
    """K tokens of each distribution. Each stands for its probability over its chance of being drawn."""

    log_p: Tensor  # [n, K], at `temperature`
    log_chance: Tensor  # [n, K]
    columns: Tensor  # [n, K], and -1 for a token that the student lacks
    temperature: float
    groups: range = range(0)  # the columns that several tokens share

    def _weighted(self, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
        """Columns, their weights and their log-probabilities. A row has no column twice with a weight."""
        columns, lacking = self.columns.clamp(min=0), self.columns < 0
        log_p = self.log_p * (self.temperature / temperature)
        log_weights = (log_p - self.log_chance).masked_fill(lacking, NEVER)
        total = log_weights.logsumexp(1, keepdim=True)
        weights, log_p = (log_weights - total).exp().masked_fill(lacking, 0), log_p - total
        for group in self.groups:
            is_member = columns == group
            mass = (weights * is_member).sum(1, keepdim=True)
            weights = torch.cat([weights.masked_fill(is_member, 0), mass], 1)
            log_p = torch.cat([log_p, mass.log().clamp(min=NEVER)], 1)
            columns = torch.cat([columns, torch.full_like(columns[:, :1], group)], 1)
        return columns, weights, log_p

    def divergence(self, kind: str, temperature: float, log_q: Tensor) -> tuple[Tensor, Tensor]:
        assert kind == "forward_kl"  # the others need the teacher's probability of every token
        columns, weights, log_p = self._weighted(temperature)
        value = (weights * (log_p - log_q.gather(1, columns))).sum(1, keepdim=True)
        return value, log_q.exp_().mul_(weights.sum(1, keepdim=True)).scatter_add_(1, columns, -weights)

    def likeliest(self) -> Tensor:
        columns, weights, log_p = self._weighted(1)
        return columns.gather(1, log_p.masked_fill(weights == 0, NEVER).argmax(1, keepdim=True))[:, 0]


@compiling.when_asked
def _divergence(kind: str, log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """The divergence between teacher p and student q [n, 1], and its gradient with respect to q's logits [n, V].

    It overwrites its arguments.
    """
    if kind == "forward_kl":
        p = log_p.exp()
        return log_p.sub_(log_q).mul_(p).sum(1, keepdim=True), log_q.exp_().sub_(p)
    # Reverse KL and Jensen-Shannon both use KL(q || r), whose gradient is q * (log q - log r - KL).
    # For reverse KL, r is p. For Jensen-Shannon, r is the mean of p and q.
    log_r = log_p if kind == "reverse_kl" else torch.logaddexp(log_p, log_q).sub_(math.log(2))
    q, ratio = log_q.exp(), log_q.sub_(log_r)
    value = (q * ratio).sum(1, keepdim=True)
    grad = ratio.sub_(value).mul_(q)
    if kind == "reverse_kl":
        return value, grad
    return (value + (log_p.exp() * (log_p - log_r)).sum(1, keepdim=True)) / 2, grad.div_(2)
