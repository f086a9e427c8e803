"""Losses on a chunk of logits, each with its gradient. `head.TokenLoss` describes the contract."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.models.kernels.head import Head, TokenLoss


def cross_entropy(targets: Tensor) -> TokenLoss:
    def loss(logits: Tensor, rows: slice, gradient: bool) -> tuple[Tensor, Tensor | None]:
        wanted = targets[rows, None]
        log_q = torch.log_softmax(logits, 1, out=logits)
        losses = -log_q.gather(1, wanted)
        return losses, log_q.exp_().scatter_add_(1, wanted, torch.full_like(losses, -1)) if gradient else None

    return loss


def by_autograd(token_loss: Callable[[Tensor, Tensor], Tensor], targets: Tensor) -> TokenLoss:
    """For any function from logits [n, V] and targets [n] to losses [n]. Cross-entropy is a second metric."""

    def loss(logits: Tensor, rows: slice, gradient: bool) -> tuple[Tensor, Tensor | None]:
        entropy = F.cross_entropy(logits, targets[rows], reduction="none")
        with torch.set_grad_enabled(gradient):
            losses = token_loss(logits.requires_grad_(gradient), targets[rows])
            grad = torch.autograd.grad(losses.sum(), logits)[0].contiguous() if gradient else None
        return torch.stack([losses.detach(), entropy], 1), grad

    return loss


def distillation(
    targets: Tensor, teacher_hidden: Tensor, teacher: Head, divergence: str, temperature: float, mix: float
) -> TokenLoss:
    """`mix` is the share of cross-entropy in the loss.

    Row i of the teacher's head is the student's token i. Student rows beyond those count only in cross-entropy.

    Without a gradient, three more metrics follow the loss: forward KL at temperature 1, top-1 agreement, cross-entropy.
    """
    hard = cross_entropy(targets)

    def loss(logits: Tensor, rows: slice, gradient: bool) -> tuple[Tensor, Tensor | None]:
        theirs = teacher.logits(teacher_hidden[rows])
        ours = logits[:, : theirs.shape[1]]
        soft, soft_grad = _divergence(divergence, _log_softmax(theirs, temperature), _log_softmax(ours, temperature))
        soft = soft * ((1 - mix) * temperature**2)
        if not gradient:
            kl = _divergence("forward_kl", theirs.log_softmax(1), ours.log_softmax(1))[0]
            agrees = (theirs.argmax(1) == logits.argmax(1))[:, None]
            entropy = hard(logits, rows, False)[0]
            return torch.cat([soft + mix * entropy, kl, agrees, entropy], 1), None
        soft_grad *= (1 - mix) * temperature
        if not mix and soft_grad.shape == logits.shape:
            return soft, soft_grad
        entropy, grad = hard(logits, rows, True)
        assert grad is not None
        grad.mul_(mix)[:, : theirs.shape[1]] += soft_grad
        return soft + mix * entropy, grad

    return loss


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(1)


def _divergence(kind: str, log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """Between teacher p and student q: the value [n, 1] and its gradient by q's logits. Overwrites its arguments."""
    if kind == "forward_kl":
        p = log_p.exp()
        return log_p.sub_(log_q).mul_(p).sum(1, keepdim=True), log_q.exp_().sub_(p)
    # The other two are built on KL(q || r), whose gradient is q * (log q - log r - KL).
    log_r = log_p if kind == "reverse_kl" else torch.logaddexp(log_p, log_q).sub_(math.log(2))
    q, ratio = log_q.exp(), log_q.sub_(log_r)
    value = (q * ratio).sum(1, keepdim=True)
    grad = ratio.sub_(value).mul_(q)
    if kind == "reverse_kl":
        return value, grad
    return (value + (log_p.exp() * (log_p - log_r)).sum(1, keepdim=True)) / 2, grad.div_(2)
