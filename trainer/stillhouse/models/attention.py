"""Attention over documents packed into one row, on plain SDPA. Its cost follows the documents' lengths."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.models import cpu_attention
from stillhouse.models.packing import Pack

NAME = "per_document"


def has_fast_gqa(x: Tensor) -> bool:
    """Whether SDPA takes `enable_gqa` without falling back to its math kernel, whose memory is quadratic."""
    return not x.is_cuda or (x.dtype != torch.float32 and torch.cuda.get_device_capability(x.device) >= (8, 0))


def works_in_chunks(config: Any) -> bool:
    """Such a model's mask has a size like a sliding window's, and another meaning."""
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
    **_: Any,
) -> tuple[Tensor, None]:
    """query [1, H, N, D], key and value [1, H_kv, N, D] to [1, N, H, D]. In place of a mask it gets the window."""
    window, repeats = attention_mask, query.shape[1] // key.shape[1]
    if repeats > 1 and (softcap or window or not has_fast_gqa(value)):
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    scale = scaling or query.shape[-1] ** -0.5
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary positions leave them in fp32
    sizes = [group.tokens for group in pack.groups]
    parts = [pack.spread(x.squeeze(0).transpose(0, 1)).split(sizes) for x in (query, key, value)]
    outputs = []
    for group, *inputs in zip(pack.groups, *parts, strict=True):
        q, k, v = (group.pad(x).transpose(1, 2) for x in inputs)
        outputs.append(group.unpad(_attend(q, k, v, scale, dropout, window, softcap).transpose(1, 2)))
    return pack.merge(torch.cat(outputs) if len(outputs) > 1 else outputs[0]).unsqueeze(0), None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, dropout: float, window: int | None, softcap: float | None
) -> Tensor:
    """Causal attention over a batch of documents, [B, H, L, D], by the fastest means that has these settings."""
    length, grouped = q.shape[2], q.shape[1] > k.shape[1]
    if not softcap and length <= (window or length):
        if cpu_attention.takes(q, k, v) and not dropout:
            return cpu_attention.causal_attention(q, k, v, scale)
        return F.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True, scale=scale, enable_gqa=grouped)
    mask = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    if not softcap:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
    scores = torch.tanh(q @ k.mT * scale / softcap) * softcap
    shares = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32)
    return F.dropout(shares, dropout).to(v.dtype) @ v


def _window_as_mask(local_size: int | None = None, **_: Any) -> int | None:
    """Some models apply their sliding window only through the mask, so we take it from where the mask is made."""
    return local_size


def install() -> None:
    """Registers our attention, and keeps transformers' own SDPA off the math kernel on older cards."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations import sdpa_attention

    if NAME not in AttentionInterface():
        AttentionInterface.register(NAME, per_document_attention)
        AttentionMaskInterface.register(NAME, _window_as_mask)
        allowed = sdpa_attention.use_gqa_in_sdpa
        sdpa_attention.use_gqa_in_sdpa = lambda mask, key, *rest: (
            has_fast_gqa(rest[0] if rest else key) and allowed(mask, key, *rest)
        )


@contextmanager
def using_attention(model: Any, name: str) -> Iterator[None]:
    before = model.config._attn_implementation
    model.set_attn_implementation(name)
    try:
        yield
    finally:
        model.set_attn_implementation(before)
