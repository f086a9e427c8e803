"""The ways of storing a target. A shard names the codec of each of its targets."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SINK_NORM = 4  # a token whose norm is over this many times the median counts as an attention sink
ID_BITS, LEVEL_BITS = 20, 12  # of each 32-bit word of a sample
LEAST_LOG_P = -30.0
LEVEL_STEP = (-LEAST_LOG_P) ** 0.5 / (2**LEVEL_BITS - 1)
SHARED_PARTS = ("mean", "std")  # of what `encode` makes; every other tensor has a row for each row of y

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


def _encode_sampled(y: Tensor, _: Tensor) -> dict[str, Tensor]:
    """Packs each token and its probability into one word. A level is of sqrt(-log p), so large ones are the finest."""
    draws = y.shape[1] // 2
    log_p, ids, log_threshold = y.split([draws, draws, 1], 1)

    def level(logs: Tensor) -> Tensor:
        return (logs.clamp(LEAST_LOG_P, 0).neg().sqrt() / LEVEL_STEP).round().long()

    return {"words": (level(log_p) << ID_BITS | ids.long()).int(), "threshold": level(log_threshold).short()}


def _decode_sampled(read: Read, rows: slice) -> Tensor:
    words = read("words", rows)
    levels = (words >> ID_BITS) & (2**LEVEL_BITS - 1), read("threshold", rows)
    log_p, log_threshold = (-(level * LEVEL_STEP).square() for level in levels)
    return torch.cat([log_p, (words & (2**ID_BITS - 1)).float(), log_threshold], 1)


CODECS = {
    "fp32": Codec(lambda y, _: {"values": y.float()}, lambda read, rows: read("values", rows)),
    "bf16": Codec(lambda y, _: {"values": y.bfloat16()}, lambda read, rows: read("values", rows)),
    "int8": Codec(_encode_int8, _decode_int8),
    "sampled": Codec(_encode_sampled, _decode_sampled),
}
