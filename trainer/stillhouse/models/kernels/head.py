"""The output head and its loss, in chunks of tokens, so that the full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_LOGITS = 2**24  # 64 MiB in fp32
CPU_SLICE, GPU_SLICE = 2**21, 2**24  # how many values of the head's gradient are accumulated at a time

# A loss on one chunk of n tokens.
# It takes fp32 logits [n, V], which it may overwrite, the chunk's rows, and whether a gradient is wanted.
# It returns metrics per token [n, K], the loss first, and the loss's gradient with respect to the logits [n, V].
TokenLoss = Callable[[Tensor, slice, bool], tuple[Tensor, Tensor | None]]


@dataclass
class Head:
    """logits = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)"""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = F.linear(hidden.to(self.weight.dtype), self.weight, self.bias).float()
        if self.scale != 1:
            logits *= self.scale
        if self.softcap:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits

    def apply(self, change: Callable[[Tensor], Tensor]) -> "Head":
        """A copy with `change` applied to the weight and the bias."""
        return replace(self, weight=change(self.weight), bias=None if self.bias is None else change(self.bias))


def computing_dtype(weight: Tensor) -> torch.dtype:
    """The dtype of a matrix product with this weight, taking autocast into account."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def chunk_tokens(vocabulary: int) -> int:
    return max(CHUNK_LOGITS // vocabulary, 128)


def chunked_loss(
    hidden: Tensor, head: Head, weights: Tensor, loss: TokenLoss, grad_scale: float
) -> tuple[Tensor, Tensor]:
    """The weighted sum of `loss` over hidden [N, D], and the unweighted metrics of each token [N, K].

    `grad_scale` is what the sum will be multiplied by before its backward pass.
    """
    return _ChunkedLoss.apply(hidden, head.weight, head.bias, head, weights, loss, grad_scale, torch.is_grad_enabled())


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right. A 16-bit product is added in slices, to avoid a temporary as large as the head."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
        return
    rows = (CPU_SLICE if total.is_cpu else GPU_SLICE) // total.shape[1]
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        part += factor @ right


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients during the forward pass, while each chunk's logits exist, which saves recomputing them.

    They are multiplied by `grad_scale` from the start, because in fp16 they would underflow without the loss scale.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        weights: Tensor,
        loss: TokenLoss,
        grad_scale: float,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        dtype = computing_dtype(weight)
        head, hidden = head.apply(lambda x: x.to(dtype)), hidden.to(dtype)
        grad_hidden = torch.empty_like(hidden) if training else None
        grad_weight = torch.zeros_like(weight) if training and weight.requires_grad else None
        grad_bias = torch.zeros_like(bias) if training and bias is not None and bias.requires_grad else None

        def work_on(rows: slice) -> Tensor:
            """One chunk's metrics. As a function, it frees the chunk's logits before the next chunk's are made."""
            logits = head.logits(hidden[rows])
            slope = 1 - (logits / head.softcap).square_() if training and head.softcap else None
            metrics, grad = loss(logits, rows, training)
            if grad is None or grad_hidden is None:
                return metrics
            del logits
            grad *= weights[rows, None] * (grad_scale * head.scale)
            if slope is not None:  # the soft cap's derivative
                grad.mul_(slope)
            grad = grad.to(dtype)
            torch.mm(grad, head.weight, out=grad_hidden[rows])
            if grad_weight is not None:
                _add_product(grad_weight, grad.T, hidden[rows])
            if grad_bias is not None:
                grad_bias.add_(grad.sum(0))
            return metrics

        step = chunk_tokens(len(weight))
        with torch.autocast(device, enabled=False):
            metrics = [work_on(slice(start, start + step)) for start in range(0, len(hidden), step)]
        per_token = torch.cat(metrics)
        ctx.gradients, ctx.grad_scale = (grad_hidden, grad_weight, grad_bias), grad_scale
        ctx.mark_non_differentiable(per_token)
        return (per_token[:, 0] * weights).sum(), per_token

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        remaining_scale = grad_output / ctx.grad_scale
        scaled = [None if grad is None else grad.mul_(remaining_scale) for grad in gradients]
        return *scaled, None, None, None, None, None
