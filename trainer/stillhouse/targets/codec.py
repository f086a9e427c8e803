"""The ways of storing a target. A shard names the codec of each of its targets."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SINK_NORM = 4  # a token whose norm is over this many times the median counts as an attention sink

Read = Callable[[str, slice], Tensor]  # fetches some rows of one of the tensors that `encode` made


class Codec(NamedTuple):
    encode: Callable[[Tensor, Tensor], dict[str, Tensor]]  # from y [N, D], and whether each row begins an example
    decode: Callable[[Read, slice], Tensor]  # restores some rows


def _encode_int8(y: Tensor, is_first: Tensor) -> dict[str, Tensor]:
    """Standardises each channel, and then takes one scale per token.

    First tokens and attention sinks have channel statistics of their own, because their huge channels would otherwise
    coarsen every other token's.
    """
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
        "values": (standard / scale).round().to(torch.int8),
        "scale": scale,
        "group": groups.to(torch.uint8),
        "mean": mean,
        "std": std,
    }


def _decode_int8(read: Read, rows: slice) -> Tensor:
    groups = read("group", rows).long()
    mean = read("mean", slice(0, 3))[groups]
    standard = read("values", rows) * read("scale", rows)
    std = read("std", slice(0, 3))[groups]
    return torch.addcmul(mean, standard, std)


CODECS = {
    "bf16": Codec(lambda y, _: {"values": y.bfloat16()}, lambda read, rows: read("values", rows)),
    "int8": Codec(_encode_int8, _decode_int8),
}
