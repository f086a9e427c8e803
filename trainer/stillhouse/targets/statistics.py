"""Norm percentiles and channel statistics of a cache, gathered shard by shard."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

PERCENTILES = (1, 10, 50, 90, 99)
MOST_NORMS = 2**22


def summarise(y: Tensor, is_first: Tensor) -> dict[str, Tensor]:
    """Each token's norm, and the count, sum and sum of squares per channel of all but first tokens."""
    norms = y.float().norm(dim=1)
    sums = torch.zeros(3, y.shape[1], dtype=torch.float64)
    for chunk in y[~is_first & norms.isfinite()].split(4096):
        chunk = chunk.double()
        sums += torch.stack([torch.full_like(sums[0], len(chunk)), chunk.sum(0), chunk.square().sum(0)])
    return {"norms": norms, "sums": sums}


def combine(summaries: Iterable[dict[str, Tensor]], tokens: int) -> dict[str, Any]:
    """The keys of meta.json. Percentiles are exact up to four million tokens, and from an even sample beyond."""
    stride, sample, sums = tokens // MOST_NORMS + 1, [], torch.zeros(3, 1, dtype=torch.float64)
    for summary in summaries:
        sample.append(summary["norms"][::stride].clone())
        sums = sums + summary["sums"]
    norms = torch.cat(sample).double().numpy()
    norms = norms[np.isfinite(norms)]
    mean = sums[1] / sums[0].clamp(min=1)
    percentiles = {f"p{p}": float(np.percentile(norms, p)) for p in PERCENTILES}
    return {
        "norms": percentiles,
        "norm_mean": float(norms.mean()),
        "norm_floor": percentiles["p50"],
        "mean": mean.tolist(),
        "std": (sums[2] / sums[0].clamp(min=1) - mean**2).clamp(min=0).sqrt().tolist(),
    }
