"""Storing hidden states in bf16, or in int8 at half the size."""

from collections.abc import Callable

import torch
from torch import Tensor

SINK_NORM = 4  # a token whose norm is over this many times the median counts as an attention sink


def encode(y: Tensor, is_first: Tensor, storage: str) -> dict[str, Tensor]:
    """The tensors that store y [N, D].

    int8 standardises each channel and then takes one scale per token. First tokens and attention sinks have channel
    statistics of their own, because their huge channels would otherwise coarsen every other token's.
    """
    if storage == "bf16":
        return {"y": y.bfloat16()}
    y = y.float()
    norms = y.norm(dim=1)
    # Group 0 is ordinary tokens, 1 is first tokens, and 2 is attention sinks.
    groups = torch.where(norms > SINK_NORM * norms.median(), 2, is_first.long())
    mean, std = torch.zeros(3, y.shape[1]), torch.ones(3, y.shape[1])
    for group in groups.unique().tolist():
        deviation, mean[group] = torch.std_mean(y[groups == group], 0, correction=0)
        std[group] = deviation.clamp(min=1e-3 * deviation.median().item() + 1e-12)
    standard = (y - mean[groups]) / std[groups]
    scale = standard.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
    return {
        "y": (standard / scale).round().to(torch.int8),
        "scale": scale,
        "group": groups.to(torch.uint8),
        "mean": mean,
        "std": std,
    }


def decode(read: Callable[[str, slice], Tensor], rows: slice) -> Tensor:
    """Restores some rows of what `encode` stored. `read(name, rows)` fetches rows of one tensor."""
    y = read("y", rows)
    if y.dtype != torch.int8:
        return y
    groups = read("group", rows).long()
    mean = read("mean", slice(0, 3))[groups]
    standard = y * read("scale", rows)
    std = read("std", slice(0, 3))[groups]
    return torch.addcmul(mean, standard, std)
