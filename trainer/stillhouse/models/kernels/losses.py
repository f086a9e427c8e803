"""Losses on a chunk of logits, each with its gradient. `head.TokenLoss` describes the contract."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse.errors import UserError
from stillhouse.models.kernels import compiling
from stillhouse.models.kernels.head import TokenLoss


def cross_entropy(targets: Tensor) -> TokenLoss:
    return lambda logits, rows, gradient: _cross_entropy(logits, targets[rows, None], gradient)


@compiling.when_asked
def _cross_entropy(logits: Tensor, wanted: Tensor, gradient: bool) -> tuple[Tensor, Tensor | None]:
    log_q = torch.log_softmax(logits, 1, out=logits)
    losses = -log_q.gather(1, wanted)
    if not gradient:
        return losses, None
    # The gradient is the softmax minus the one-hot target.
    return losses, log_q.exp_().scatter_add_(1, wanted, torch.full_like(losses, -1))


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
