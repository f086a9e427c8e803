"""Causal attention in bf16 on a CPU, where SDPA's backward pass takes twice as long as the matrix products in it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256  # queries per block; blocks keep memory linear and skip most of what the causal mask hides
DIGITS = 4  # bf16 terms whose sum stands for one fp32 value: three would do, but the CPU multiplies in pairs
SHORTEST = 16  # tokens; below it, products are too small for the CPU's bf16 kernels, and fp32 is faster


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether `causal_attention` supports these inputs. Its kernel checks nothing: strided channels give NaN."""
    usual = value.shape[-1] == query.shape[-1] and all(x.stride(-1) == 1 for x in (query, key, value))
    return usual and value.is_cpu and value.dtype == torch.bfloat16


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Maps query [B, H, L, D] and key and value [B, H_kv, L, D] to [B, H, L, D]."""
    if query.shape[2] >= SHORTEST:
        return _Attention.apply(query, key, value, scale)
    with torch.autocast("cpu", enabled=False):
        wide = query.float(), key.float(), value.float()
        return F.scaled_dot_product_attention(*wide, is_causal=True, scale=scale, enable_gqa=True).to(value.dtype)


def _with_offsets(x: Tensor, offsets: Tensor) -> Tensor:
    """Appends columns to `x`, so that `result @ _subtracting(y).mT` equals `x @ y.mT - offsets`.

    A matrix product accumulates in fp32 and rounds only at the end. Subtracting after that rounding would leave the
    gradients with five times the error.
    """
    columns = [x]
    for _ in range(DIGITS):
        columns.append(offsets.to(x.dtype))
        offsets = offsets - columns[-1]
    return torch.cat(columns, -1)


def _subtracting(y: Tensor) -> Tensor:
    """Appends columns of -1 to `y`, which meet those that `_with_offsets` appends."""
    return F.pad(y, (0, DIGITS), value=-1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # This is SDPA's own kernel. We call it by its private name, since the public function drops the log-sum-exp.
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
        grad_query = torch.empty_like(query)
        grad_key, grad_value = torch.zeros(key.shape), torch.zeros(value.shape)
        for start in range(0, length, BLOCK):
            stop = min(start + BLOCK, length)
            # Query heads that share a key head are stacked as rows, so that the keys need not be repeated.
            q, g, wide_q, wide_g = (
                x[:, :, start:stop].reshape(batch, key.shape[1], -1, x.shape[-1]).contiguous()
                for x in (query, grad, wide_query, wide_grad)
            )
            k, v = key[:, :, :stop].contiguous(), value[:, :, :stop]
            probabilities = (wide_q @ _subtracting(k).mT).mul_(ctx.scale).exp_()
            probabilities.view(batch, heads, -1, stop).tril_(start)
            grad_scores = (wide_g @ _subtracting(v).mT).mul_(probabilities)
            grad_query[:, :, start:stop] = (grad_scores @ k).view(batch, heads, stop - start, -1)
            grad_key[:, :, :stop] += grad_scores.mT @ q
            grad_value[:, :, :stop] += probabilities.mT @ g
        return grad_query.mul_(ctx.scale), grad_key.mul_(ctx.scale), grad_value, None
