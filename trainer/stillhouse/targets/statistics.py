"""Norm percentiles and channel statistics of a cache, gathered part by part."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.corpus.examples import Example, Examples, Sample, iterate
from stillhouse.corpus.prompts import batched
from stillhouse.models.kernels.packing import first_tokens

PERCENTILES = (1, 10, 50, 90, 99)
MOST_NORMS = 2**22
SAMPLE_TOKENS = 2**20
CHUNK_EXAMPLES = 64


def of_examples(examples: Examples, tokens: int) -> dict[str, Any]:
    """The statistics of a split with so many tokens. Beyond a million, they come from an evenly spaced sample."""
    sample = Sample(examples, math.ceil(len(examples) * SAMPLE_TOKENS / tokens))
    return combine(map(_summarise_examples, batched(iterate(sample), CHUNK_EXAMPLES)), 0)


def _summarise_examples(examples: list[Example]) -> dict[str, Tensor]:
    targets = [example.y for example in examples if example.y is not None]
    return summarise(torch.cat(targets), first_tokens(list(map(len, targets))))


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
    """Merges summaries into the statistics of meta.json.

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
