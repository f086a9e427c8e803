"""How closely predicted hidden states agree with the teacher's.

A text's first token is an attention sink with a huge norm, so it has metrics of its own and stays out of the others.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.examples import Examples, read_all
from stillhouse.models.kernels.packing import first_tokens
from stillhouse.tasks.base import Measure

SUMS = (
    "loss",
    "tokens",
    "error",
    "spread",
    "cosine",
    "centred_cosine",
    "relative_error",
    "mean_cosine",
    "mean_error",
    "texts",
    "first_cosine",
    "first_error",
)
SHOWN = {
    "r2": "R²",
    "cosine": "cosine",
    "centred_cosine": "centred cosine",
    "relative_error": "relative error",
    "first_error": "first token's error",
    "loss": "loss",
}
WORST_PROMPTS = 10


@dataclass
class Targets:
    """Statistics of the training targets."""

    mean: Tensor
    variance: float  # summed over the channels
    median_norm: float

    @classmethod
    def of(cls, meta: dict[str, Any], device: torch.device) -> "Targets":
        variance = sum(deviation**2 for deviation in meta["std"])
        return cls(torch.tensor(meta["mean"], device=device), variance or meta["norm_floor"] ** 2, meta["norm_floor"])

    def compare(self, predicted: Tensor, y: Tensor, lengths: list[int]) -> Tensor:
        """Each token's contribution to every column of SUMS except `loss`: [N, len(SUMS) - 1]."""
        error = (predicted - y).norm(dim=1)
        spread = (y - self.mean).norm(dim=1)
        norm = y.norm(dim=1).clamp(min=1e-12)
        cosine = F.cosine_similarity(predicted, y)
        one = torch.ones_like(norm)
        centred = F.cosine_similarity(predicted - self.mean, y - self.mean)
        mean_cosine = F.cosine_similarity(self.mean[None], y)
        rest = torch.stack([one, error**2, spread**2, cosine, centred, error / norm, mean_cosine, spread / norm], 1)
        first = torch.stack([one, cosine, error / norm], 1)
        is_first = first_tokens(lengths).to(y.device)[:, None]
        return torch.cat([rest.masked_fill(is_first, 0), first.masked_fill(~is_first, 0)], 1)


def summarise(rows: Tensor) -> dict[str, float]:
    """The metrics of some examples, from their rows of SUMS."""
    sums = dict(zip(SUMS, rows.sum(0).tolist(), strict=True))
    tokens, texts = sums["tokens"], sums["texts"]
    metrics: dict[str, float] = {"loss": sums["loss"] / (tokens + texts)}
    if tokens:
        metrics["r2"] = 1 - sums["error"] / (sums["spread"] or 1)
        metrics |= {name: sums[name] / tokens for name in ("cosine", "centred_cosine", "relative_error")}
    return metrics | {name: sums[name] / texts for name in ("first_cosine", "first_error")}


def validate(splits: dict[str, Examples], measure: Measure, thorough: bool) -> dict[str, Any]:
    val: dict[str, Any] = {}
    if examples := splits["val"]:
        rows = measure(examples)
        val |= summarise(rows)
        tokens, cosine, error = (
            float(rows[:, SUMS.index(name)].sum()) for name in ("tokens", "mean_cosine", "mean_error")
        )
        if tokens:
            val["mean_predictor"] = {
                "r2": 0.0,
                "cosine": cosine / tokens,
                "centred_cosine": 0.0,
                "relative_error": error / tokens,
            }
        if thorough:
            val |= _details(examples, rows)
    if probes := splits["probe"]:
        val["probes"] = {
            probe.kind: summarise(row[None]) for probe, row in zip(read_all(probes), measure(probes), strict=True)
        }
    return val


def _details(examples: Examples, rows: Tensor) -> dict[str, object]:
    """Metrics by prompt length, in buckets that double, and the prompts with the highest loss per token."""
    sizes = torch.tensor([examples.size(i) for i in range(len(examples))])
    buckets = sizes.log2().long()
    by_length = {}
    for n in buckets.unique().tolist():
        span = f"{2**n}-{2 ** (n + 1) - 1}"
        by_length[span] = {"prompts": int((buckets == n).sum())} | summarise(rows[buckets == n])
    worst = (rows[:, 0] / sizes).argsort(descending=True)[:WORST_PROMPTS].tolist()
    return {
        "by_length": by_length,
        "worst": [{"source": examples[i].source, "text": examples[i].text} | summarise(rows[i, None]) for i in worst],
    }


def report(val: dict[str, Any], start: dict[str, Any]) -> None:
    def table(title: str, rows: dict[str, dict[str, float]]) -> None:
        measured = {label: metrics for label, metrics in rows.items() if metrics.keys() & SHOWN}
        if measured:
            console.table([title, *SHOWN.values()], [[label, *map(row.get, SHOWN)] for label, row in measured.items()])

    overall = {"mean predictor": val.get("mean_predictor", {}), "ridge start": start, "trained": val}
    probes = {f"probe {name}": metrics for name, metrics in val.get("probes", {}).items()}
    table("validation", overall | probes)

    by_length = {f"{span} tokens ({row['prompts']} prompts)": row for span, row in val.get("by_length", {}).items()}
    table("by length", by_length)

    worst = {f"{row['source'].rpartition('/')[2]} {row['text'][:50]!r}": row for row in val.get("worst", [])}
    table("worst prompts", worst)
