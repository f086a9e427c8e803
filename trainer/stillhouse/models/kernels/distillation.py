"""The loss of distillation on a chunk of logits. `head.TokenLoss` describes the contract."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.models.kernels.classes import Classes
from stillhouse.models.kernels.distributions import Distributions, softened
from stillhouse.models.kernels.losses import cross_entropy


@dataclass
class Distillation:
    """A divergence from the teacher's distribution, mixed with cross-entropy.

    Without a gradient, more metrics follow the loss: forward KL at temperature 1, top-1 agreement and cross-entropy.
    With `matched`, that comes last, and the KL and the agreement of an unmatched token are 0.
    """

    targets: Tensor  # [N]
    teacher: Callable[[slice], Distributions]  # of a chunk's rows
    divergence: str
    temperature: float
    mix: float  # the share of cross-entropy
    tokens: int  # the student's rows that the teacher has too; the others count only in cross-entropy
    classes: Classes | None = None  # the student's, if the teacher has another vocabulary
    matched: Tensor | None = None  # [N], 0 for the tokens that have no distribution, and only cross-entropy

    def __call__(self, logits: Tensor, rows: slice, gradient: bool) -> tuple[Tensor, Tensor | None]:
        teacher, temperature, hard = self.teacher(rows), self.temperature, cross_entropy(self.targets)
        matched = 1.0 if self.matched is None else self.matched[rows, None]
        share = (1 - self.mix) * matched  # of the divergence

        compared = softened(logits[:, : self.tokens], temperature)
        soft, soft_grad = teacher.divergence(self.divergence, temperature, self._pooled(compared).log_softmax(1))
        soft = soft * (share * temperature**2)
        if not gradient:
            plain = self._pooled(logits[:, : self.tokens])
            likeliest = (plain if self.classes else logits).argmax(1)
            agrees = teacher.likeliest() == likeliest
            if self.classes:  # the last class holds tokens that differ
                agrees &= likeliest != self.classes.groups[-1]
            kl = teacher.divergence("forward_kl", 1, plain.log_softmax(1))[0]
            entropy = hard(logits, rows, False)[0]
            metrics = [soft + (1 - share) * entropy, kl * matched, agrees[:, None] * matched, entropy]
            return torch.cat([*metrics, matched] if isinstance(matched, Tensor) else metrics, 1), None

        if self.classes:
            soft_grad = self.classes.spread(soft_grad, compared)
        soft_grad *= share * temperature
        if not self.mix and self.matched is None and soft_grad.shape == logits.shape:
            return soft, soft_grad
        entropy, grad = hard(logits, rows, True)
        assert grad is not None
        grad.mul_(1 - share)[:, : self.tokens] += soft_grad
        return soft + (1 - share) * entropy, grad

    def _pooled(self, logits: Tensor) -> Tensor:
        return self.classes.pool(logits) if self.classes else logits
