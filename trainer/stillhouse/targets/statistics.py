"""Norm percentiles and channel statistics of a cache, gathered shard by shard."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

PERCENTILES = (1, 10, 50, 90, 99)
MOST_NORMS = 2**22


def summarise(y: Tensor, is_first: Tensor) -> dict[str, Tensor]:
    """For y [N, D]: each token's norm [N], and each channel's count, sum and sum of squares [3, D].

    The sums leave out first tokens, and tokens that are not finite.
    """
    norms = y.float().norm(dim=1)
    sums = torch.zeros(3, y.shape[1], dtype=torch.float64)
    for chunk in y[~is_first & norms.isfinite()].split(4096):
        chunk = chunk.double()
        sums += torch.stack([torch.full_like(sums[0], len(chunk)), chunk.sum(0), chunk.square().sum(0)])
    return {"norms": norms, "sums": sums}


def combine(summaries: Iterable[dict[str, Tensor]], tokens: int) -> dict[str, Any]:
    """Merges the shards' summaries into the statistics of meta.json.

    Percentiles are exact up to four million tokens. Beyond that they come from an evenly spaced sample.
    """
    stride = tokens // MOST_NORMS + 1
    sample = []
    sums = torch.zeros(3, 1, dtype=torch.float64)
    for summary in summaries:
        sample.append(summary["norms"][::stride].clone())
        sums = sums + summary["sums"]
    norms = torch.cat(sample).double().numpy()
    norms = norms[np.isfinite(norms)]
    mean = sums[1] / sums[0].clamp(min=1)
    variance = sums[2] / sums[0].clamp(min=1) - mean**2
    percentiles = {f"p{p}": float(np.percentile(norms, p)) for p in PERCENTILES}
    return {
        "norms": percentiles,
        "norm_mean": float(norms.mean()),
        "norm_floor": percentiles["p50"],
        "mean": mean.tolist(),
        "std": variance.clamp(min=0).sqrt().tolist(),
    }
