"""How closely predicted hidden states agree with the teacher's.

A text's first token is an attention sink with a huge norm, so it has metrics of its own and stays out of the others.
The exception is a pipeline's `r2`, which is that of all that the denoiser gets.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.examples import Examples, read_all
from stillhouse.tasks.base import Measure
from stillhouse.tasks.distill_hidden.coverage import RARE
from stillhouse.tasks.distill_hidden.positions import Positions, Template

FREQUENCIES = ("never seen", "rarely seen", "often seen")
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
    "prompt_tokens",
    "own_error",
    "all_error",
    "all_spread",
    "prompt_error",
    "prompt_spread",
    "padding_error",
    "padding_spread",
    *(f"{group}_{name}" for group in FREQUENCIES for name in ("tokens", "error", "spread")),
    "pooled_texts",
    "pooled_error",
    "pooled_spread",
    "pooled_cosine",
)
SHOWN = {
    "prompt_r2": "prompt's R²",
    "r2": "R²",
    "padding_r2": "padding's R²",
    "pooled_r2": "pooled R²",
    "cosine": "cosine",
    "centred_cosine": "centred cosine",
    "relative_error": "relative error",
    "first_error": "first token's error",
    "loss": "loss",
}
GROUPS = ("all", "prompt", "padding", "pooled")
WORST_PROMPTS = 10


@dataclass
class Spread:
    """Statistics of some training targets."""

    mean: Tensor
    variance: float  # summed over the channels
    median_norm: float

    @classmethod
    def of(cls, meta: dict[str, Any], device: torch.device) -> "Spread":
        variance = sum(deviation**2 for deviation in meta["std"])
        return cls(torch.tensor(meta["mean"], device=device), variance or meta["norm_floor"] ** 2, meta["norm_floor"])


@dataclass
class TargetStatistics:
    rest: Spread  # of all tokens but the first
    groups: dict[str, Spread]  # of a pipeline's targets: `all`, `prompt`, `padding` and `pooled`, where it has them
    times_seen: Tensor | None = None  # of each id in training; set only for `eval`
    template: Template = field(default_factory=Template)

    @classmethod
    def of(cls, meta: dict[str, Any], device: torch.device) -> "TargetStatistics":
        groups = {name: Spread.of(group, device) for name, group in meta.get("groups", {}).items()}
        return cls(Spread.of(meta, device), groups)

    def compare(self, predicted: Tensor, y: Tensor, positions: Positions) -> Tensor:
        """Each token's contribution to every column of SUMS except `loss`: [N, len(SUMS) - 1]."""
        is_first, is_text, mean = positions.is_first.to(y.device), positions.is_text.to(y.device), self.rest.mean
        error, spread = (predicted - y).norm(dim=1), (y - mean).norm(dim=1)
        norm = y.norm(dim=1).clamp(min=1e-12)
        cosine, one = F.cosine_similarity(predicted, y), torch.ones_like(norm)
        rest = {
            "tokens": one,
            "error": error**2,
            "spread": spread**2,
            "cosine": cosine,
            "centred_cosine": F.cosine_similarity(predicted - mean, y - mean),
            "relative_error": error / norm,
            "mean_cosine": F.cosine_similarity(mean[None], y),
            "mean_error": spread / norm,
            "prompt_tokens": one * is_text,
            "own_error": error**2 * positions.is_own(self.template).to(y.device),
        }
        first = {"texts": one, "first_cosine": cosine, "first_error": error / norm}
        columns = {name: values.masked_fill(is_first, 0) for name, values in rest.items()}
        columns |= {name: values.masked_fill(~is_first, 0) for name, values in first.items()}
        for name, members in {"all": one, "prompt": is_text & ~is_first, "padding": ~is_text}.items():
            if name in self.groups:
                columns[f"{name}_error"] = error**2 * members
                columns[f"{name}_spread"] = (y - self.groups[name].mean).square().sum(1) * members
        if self.times_seen is not None:
            seen = F.pad(self.times_seen, (0, 1))[positions.ids.clamp(max=len(self.times_seen))].to(y.device)
            about_the_mean = columns.get("prompt_spread", spread**2)
            for name, members in zip(FREQUENCIES, (seen == 0, (seen > 0) & (seen < RARE), seen >= RARE), strict=True):
                values = {"tokens": one, "error": error**2, "spread": about_the_mean}
                columns |= {f"{name}_{key}": x * (members & is_text & ~is_first) for key, x in values.items()}
        return _as_sums(columns)

    def compare_pooled(self, predicted: Tensor, y: Tensor) -> Tensor:
        columns = {
            "pooled_texts": torch.ones_like(y[:, 0]),
            "pooled_error": (predicted - y).square().sum(1),
            "pooled_spread": (y - self.groups["pooled"].mean).square().sum(1),
            "pooled_cosine": F.cosine_similarity(predicted, y),
        }
        return _as_sums(columns)


def _as_sums(columns: dict[str, Tensor]) -> Tensor:
    zero = torch.zeros_like(next(iter(columns.values())))
    return torch.stack([columns.get(name, zero) for name in SUMS[1:]], 1)


def summarise(rows: Tensor) -> dict[str, float]:
    """The metrics of some examples, from their rows of SUMS."""
    sums = dict(zip(SUMS, rows.sum(0).tolist(), strict=True))
    tokens, texts, pooled = sums["tokens"], sums["texts"], sums["pooled_texts"]
    metrics: dict[str, float] = {"loss": sums["loss"] / (tokens + texts or pooled)}
    r2 = {name: 1 - sums[f"{name}_error"] / spread for name in GROUPS if (spread := sums[f"{name}_spread"])}
    if tokens:
        metrics["r2"] = r2.get("all", 1 - sums["error"] / (sums["spread"] or 1))
        metrics |= {name: sums[name] / tokens for name in ("cosine", "centred_cosine", "relative_error")}
    elif not texts and "pooled" in r2:
        metrics["r2"] = r2["pooled"]
    metrics |= {f"{name}_r2": value for name, value in r2.items() if name != "all"}
    if pooled:
        metrics["pooled_cosine"] = sums["pooled_cosine"] / pooled
    return metrics | {name: sums[name] / texts for name in ("first_cosine", "first_error") if texts}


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
                "cosine": cosine / tokens,
                "centred_cosine": 0.0,
                "relative_error": error / tokens,
            }
        if "r2" in val:
            zeros = {name: 0.0 for name in val if name.endswith("r2")}
            val["mean_predictor"] = zeros | val.get("mean_predictor", {})
        if thorough:
            val |= _details(examples, rows)
    if probes := splits["probe"]:
        val["probes"] = {
            probe.kind: summarise(row[None]) for probe, row in zip(read_all(probes), measure(probes), strict=True)
        }
    return val


def _details(examples: Examples, rows: Tensor) -> dict[str, object]:
    """Metrics by prompt length, in buckets that double, and the prompts with the highest loss per token."""
    sums = dict(zip(SUMS, rows.T, strict=True))
    buckets = (sums["prompt_tokens"] + sums["texts"]).clamp(min=1).log2().long()
    by_length = {}
    for n in buckets.unique().tolist():
        span = f"{2**n}-{2 ** (n + 1) - 1}"
        by_length[span] = {"prompts": int((buckets == n).sum())} | summarise(rows[buckets == n])
    worst = (
        (sums["loss"] / (sums["tokens"] + sums["texts"]).clamp(min=1)).argsort(descending=True)[:WORST_PROMPTS].tolist()
    )
    total = {name: float(values.sum()) for name, values in sums.items()}
    return {
        "by_frequency": {
            name: {"tokens": int(total[f"{name}_tokens"]), "r2": 1 - total[f"{name}_error"] / total[f"{name}_spread"]}
            for name in FREQUENCIES
            if total[f"{name}_spread"]
        },
        "by_length": by_length if sums["prompt_tokens"].any() else {},
        "worst": [{"source": examples[i].source, "text": examples[i].text} | summarise(rows[i, None]) for i in worst],
    }


def report(val: dict[str, Any], start: dict[str, Any], heading: str) -> None:
    def table(title: str, rows: dict[str, dict[str, float]]) -> None:
        measured = {label: metrics for label, metrics in rows.items() if metrics.keys() & SHOWN}
        if measured:
            names = [name for name in SHOWN if any(name in row for row in measured.values())]
            header = [title, *(SHOWN[name] for name in names)]
            console.table(header, [[label, *map(row.get, names)] for label, row in measured.items()])

    def counted(label: str, row: dict[str, Any], unit: str = "prompt") -> str:
        return f"{label} ({console.counted(row[f'{unit}s'], unit)})"

    overall = {"mean predictor": val.get("mean_predictor", {}), "ridge start": start, "trained": val}
    probes = {f"probe {name}": metrics for name, metrics in val.get("probes", {}).items()}
    table(heading, overall | probes)

    table("by length", {counted(f"{span} tokens", row): row for span, row in val.get("by_length", {}).items()})
    frequencies = val.get("by_frequency", {})
    table("tokens in training", {counted(name, row, "token"): row for name, row in frequencies.items()})

    worst = {f"{row['source'].rpartition('/')[2]} {row['text'][:50]!r}": row for row in val.get("worst", [])}
    table("worst prompts", worst)
