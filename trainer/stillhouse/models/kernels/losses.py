"""Losses on a chunk of logits, each with its gradient. `head.TokenLoss` describes the contract."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.errors import UserError
from stillhouse.models.kernels.head import Head, TokenLoss


def cross_entropy(targets: Tensor) -> TokenLoss:
    def loss(logits: Tensor, rows: slice, gradient: bool) -> tuple[Tensor, Tensor | None]:
        wanted = targets[rows, None]
        log_q = torch.log_softmax(logits, 1, out=logits)
        losses = -log_q.gather(1, wanted)
        if not gradient:
            return losses, None
        # The gradient is the softmax minus the one-hot target.
        return losses, log_q.exp_().scatter_add_(1, wanted, torch.full_like(losses, -1))

    return loss


def by_autograd(token_loss: Callable[[Tensor, Tensor], Tensor], targets: Tensor) -> TokenLoss:
    """Wraps any function from logits [n, V] and targets [n] to losses [n]. Adds cross-entropy as a second metric."""

    def loss(logits: Tensor, rows: slice, gradient: bool) -> tuple[Tensor, Tensor | None]:
        entropy = F.cross_entropy(logits, targets[rows], reduction="none")
        with torch.set_grad_enabled(gradient):
            losses = token_loss(logits.requires_grad_(gradient), targets[rows])
            if losses.shape != entropy.shape:
                raise UserError(
                    f"token_loss must give one loss for each of {len(entropy)} tokens, not {list(losses.shape)}"
                )
            grad = torch.autograd.grad(losses.sum(), logits)[0].contiguous() if gradient else None
        return torch.stack([losses.detach(), entropy], 1), grad

    return loss


def distillation(
    targets: Tensor, teacher_hidden: Tensor, teacher: Head, divergence: str, temperature: float, mix: float
) -> TokenLoss:
    """A divergence from the teacher's distribution, mixed with cross-entropy. `mix` is the share of cross-entropy.

    Row i of the teacher's head is the student's token i. Student rows beyond those count only in cross-entropy.

    Without a gradient, three more metrics follow the loss: forward KL at temperature 1, top-1 agreement, cross-entropy.
    """
    hard = cross_entropy(targets)

    def loss(logits: Tensor, rows: slice, gradient: bool) -> tuple[Tensor, Tensor | None]:
        teacher_logits = teacher.logits(teacher_hidden[rows])
        student_logits = logits[:, : teacher_logits.shape[1]]
        soft, soft_grad = _divergence(
            divergence, _log_softmax(teacher_logits, temperature), _log_softmax(student_logits, temperature)
        )
        soft = soft * ((1 - mix) * temperature**2)
        if not gradient:
            kl = _divergence("forward_kl", teacher_logits.log_softmax(1), student_logits.log_softmax(1))[0]
            agrees = (teacher_logits.argmax(1) == logits.argmax(1))[:, None]
            entropy = hard(logits, rows, False)[0]
            return torch.cat([soft + mix * entropy, kl, agrees, entropy], 1), None
        soft_grad *= (1 - mix) * temperature
        if not mix and soft_grad.shape == logits.shape:
            return soft, soft_grad
        entropy, grad = hard(logits, rows, True)
        assert grad is not None
        grad.mul_(mix)[:, : teacher_logits.shape[1]] += soft_grad
        return soft + mix * entropy, grad

    return loss


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(1)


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
