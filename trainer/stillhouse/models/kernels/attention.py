"""Attention over documents packed into one row, on plain SDPA. Its cost follows the documents' lengths."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.models.kernels import compiling, cpu_attention
from stillhouse.models.kernels.packing import Pack

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

NAME = "per_document"


def has_fast_gqa(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether SDPA takes `enable_gqa` without falling back to its math kernel, whose memory is quadratic."""
    return device.type != "cuda" or (dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0))


def works_in_chunks(config: PreTrainedConfig) -> bool:
    """Whether the model uses chunked attention, whose mask size looks like a sliding window but is not one."""
    return bool(getattr(config.get_text_config(), "attention_chunk_size", None))


def per_document_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: int | None,
    *,
    pack: Pack,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Maps query [1, H, N, D] and key and value [1, H_kv, N, D] to [1, N, H, D].

    `attention_mask` is not a mask: it is the size of the sliding window, or None, from `_window_as_mask`.
    """
    window, scale = attention_mask, scaling or query.shape[-1] ** -0.5
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary positions leave them in fp32
    parts = [pack.to_batches(x.squeeze(0).transpose(0, 1)) for x in (query, key, value)]
    outputs = []
    for batch, *inputs in zip(pack.batches, *parts, strict=True):
        q, k, v = (x.transpose(1, 2) for x in inputs)
        mask = batch.mask(window, q) if softcap or batch.needs_mask(window) else None
        outputs.append(_attend(q, k, v, mask, scale, dropout, softcap).transpose(1, 2))
    return pack.from_batches(outputs).unsqueeze(0), None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float, softcap: float | None
) -> Tensor:
    """Attention over [B, H, L, D], causal unless there is a mask, with the fastest kernel for these settings."""
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1 and (mask is not None or not has_fast_gqa(v.device, v.dtype)):
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    if mask is None:
        if cpu_attention.takes(q, k, v) and not dropout:
            return cpu_attention.causal_attention(q, k, v, scale)
        grouped = q.shape[1] > k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True, scale=scale, enable_gqa=grouped)
    if not softcap:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
    scores = torch.tanh(q @ k.mT * scale / softcap) * softcap
    probabilities = (scores + mask).softmax(-1, dtype=torch.float32)
    return F.dropout(probabilities, dropout).to(v.dtype) @ v


def _window_as_mask(local_size: int | None = None, **_: object) -> int | None:
    """Some models apply their sliding window only through the mask, so this mask function returns the window."""
    return local_size


def install() -> None:
    """Registers our attention, and keeps SDPA from choosing kernels that are slow or wasteful here."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations import sdpa_attention

    # An H100 prefers cuDNN's kernel, which makes a plan for each new shape, and nearly every batch has a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if NAME not in AttentionInterface():
        # Its shapes and its number of calls change with each batch, so it stays out of compiled code.
        AttentionInterface.register(NAME, compiling.left_out(per_document_attention))
        AttentionMaskInterface.register(NAME, _window_as_mask)
        allowed = sdpa_attention.use_gqa_in_sdpa

        def use_gqa(mask: Tensor | None, key: Tensor, *rest: Tensor) -> bool:
            value = rest[0] if rest else key  # only recent transformers pass it
            return has_fast_gqa(value.device, value.dtype) and allowed(mask, key, *rest)

        sdpa_attention.use_gqa_in_sdpa = use_gqa


def attention_of(model: PreTrainedModel) -> str:
    """The name of the attention function that the model is set to use."""
    return model.config._attn_implementation


@contextmanager
def using_attention(model: PreTrainedModel, name: str) -> Iterator[None]:
    before = attention_of(model)
    model.set_attn_implementation(name)
    try:
        yield
    finally:
        model.set_attn_implementation(before)
