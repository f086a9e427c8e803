"""Causal attention in bf16 on a CPU, where SDPA's backward pass takes twice as long as the matrix products in it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256  # queries at a time, which keeps memory linear and skips most of what the mask hides
DIGITS = 4  # bf16 numbers that add up to an fp32 one: three would do, but the CPU multiplies in pairs


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """The kernel underneath checks nothing, and gives NaN for strided channels."""
    usual = value.shape[-1] == query.shape[-1] and all(x.stride(-1) == 1 for x in (query, key, value))
    return usual and value.is_cpu and value.dtype == torch.bfloat16


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """query [B, H, L, D], key and value [B, H_kv, L, D] to [B, H, L, D]."""
    return _Attention.apply(query, key, value, scale)


def _with_offsets(x: Tensor, offsets: Tensor) -> Tensor:
    """Columns for `x` so that a product with `_subtracting(y)` gives `x @ y.mT - offsets`.

    A product sums in fp32 and rounds last. Subtracting after it would leave gradients with five times the error.
    """
    columns = [x]
    for _ in range(DIGITS):
        columns.append(offsets.to(x.dtype))
        offsets = offsets - columns[-1]
    return torch.cat(columns, -1)


def _subtracting(y: Tensor) -> Tensor:
    return F.pad(y, (0, DIGITS), value=-1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # SDPA's own kernel, by its private name, since the public one drops the softmax's normaliser.
        out, log_sums = torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, is_causal=True, scale=scale
        )
        ctx.save_for_backward(query, key, value, out, log_sums)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, out, log_sums = ctx.saved_tensors
        batch, heads, length, _ = query.shape
        wide_query = _with_offsets(query, log_sums[..., None] / ctx.scale)
        wide_grad = _with_offsets(grad, (grad.float() * out).sum(-1, keepdim=True))
        grad_query, grad_key, grad_value = torch.empty_like(query), *(torch.zeros(x.shape) for x in (key, value))
        for start in range(0, length, BLOCK):
            stop = min(start + BLOCK, length)
            # The heads that share a key go under each other, so that it is not repeated.
            q, g, wide_q, wide_g = (
                x[:, :, start:stop].reshape(batch, key.shape[1], -1, x.shape[-1]).contiguous()
                for x in (query, grad, wide_query, wide_grad)
            )
            k, v = key[:, :, :stop].contiguous(), value[:, :, :stop]
            shares = (wide_q @ _subtracting(k).mT).mul_(ctx.scale).exp_()
            shares.view(batch, heads, -1, stop).tril_(start)
            grad_scores = (wide_g @ _subtracting(v).mT).mul_(shares)
            grad_query[:, :, start:stop] = (grad_scores @ k).view(batch, heads, stop - start, -1)
            grad_key[:, :, :stop] += grad_scores.mT @ q
            grad_value[:, :, :stop] += shares.mT @ g
        return grad_query.mul_(ctx.scale), grad_key.mul_(ctx.scale), grad_value, None
