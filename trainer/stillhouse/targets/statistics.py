"""Norm percentiles and channel statistics of a cache, gathered part by part."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.corpus.examples import Example, Examples, Sample, iterate
from stillhouse.corpus.prompts import batched
from stillhouse.models.kernels.packing import first_tokens
from stillhouse.models.modeling_stillhouse import Outputs, Rows

PERCENTILES = (1, 10, 50, 90, 99)
MOST_NORMS = 2**22
SAMPLE_TOKENS = 2**20
CHUNK_EXAMPLES = 64


def of_examples(examples: Examples, tokens: int, outputs: Outputs | None = None) -> dict[str, Any]:
    """The statistics of a split with so many tokens. Beyond a million, they come from an evenly spaced sample."""
    sample = Sample(examples, math.ceil(len(examples) * SAMPLE_TOKENS / tokens))
    chunks = batched(iterate(sample), CHUNK_EXAMPLES)
    if outputs:
        return _of_a_pipeline(chunks, outputs)
    return combine((_summarise_examples(chunk) for chunk in chunks), 0)


def _summarise_examples(examples: list[Example]) -> dict[str, Tensor]:
    targets = [example.y for example in examples if example.y is not None and len(example.y)]
    return summarise(torch.cat(targets), first_tokens(list(map(len, targets))))


def _of_a_pipeline(chunks: Iterable[list[Example]], outputs: Outputs) -> dict[str, Any]:
    """Also `groups`: the mean of all that is read, and of its parts. Sampled padding counts by its weight."""
    summaries: dict[str, list[dict[str, Tensor]]] = defaultdict(list)
    for chunk in chunks:
        if outputs.pooled:
            pooled = torch.stack([example.pooled for example in chunk if example.pooled is not None])
            summaries["pooled"].append(summarise(pooled, torch.zeros(len(chunk), dtype=torch.bool)))
        if outputs.layers:
            y = torch.cat([example.y for example in chunk if example.y is not None])
            weights = torch.cat([e.weights[e.positions] for e in chunk if e.weights is not None])
            layout = rows_of(chunk, [example.positions for example in chunk], outputs)
            is_first, is_text = layout.positions == 0, layout.is_text
            groups = {"all": is_text | ~is_text, "rest": ~is_first, "prompt": is_text & ~is_first, "padding": ~is_text}
            for name, members in groups.items():
                if members.any():
                    summaries[name].append(summarise(y, ~members, weights))
    found = {name: combine(parts, 0) for name, parts in summaries.items()}
    usual = found.get("rest") or found.get("all") or found["pooled"]
    kept = {name: {key: group[key] for key in ("mean", "std", "norm_floor")} for name, group in found.items()}
    return usual | {"groups": kept}


def rows_of(examples: list[Example], positions: list[Tensor], outputs: Outputs) -> Rows:
    lengths = [outputs.text_length(example.ids, example.masked) for example in examples]
    return Rows.of([example.ids for example in examples], positions, lengths)


def summarise(y: Tensor, left_out: Tensor, weights: Tensor | None = None) -> dict[str, Tensor]:
    """For y [N, D]: each token's norm [N], and each channel's count, sum and sum of squares [3, D].

    The sums skip the tokens that are `left_out`, such as first tokens, and those that are not finite.
    """
    norms = y.float().norm(dim=1)
    kept = ~left_out & norms.isfinite()
    weights = torch.ones(len(y)) if weights is None else weights
    sums = torch.zeros(3, y.shape[1], dtype=torch.float64)
    for chunk, weight in zip(y[kept].split(4096), weights[kept].double().split(4096), strict=True):
        chunk = chunk.double()
        sums += torch.stack([weight.sum().expand(y.shape[1]), weight @ chunk, weight @ chunk.square()])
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
