"""A run's curves, read back from its record, and pictures of them."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stillhouse.health.logbook import LOG
from stillhouse.health.step_files import Row, read_rows
from stillhouse.health.trends import Trends

PANELS = {
    "loss_ema": "training loss, smoothed",
    "val/loss": "validation loss",
    "grad_norm": "gradient norm",
    "grad_dead_pct": "dead gradient share (%)",
    "lr": "learning rate",
    "tokens_per_s": "tokens per second",
}


@dataclass
class Curves:
    points: dict[str, list[tuple[int, float]]] = field(default_factory=lambda: defaultdict(list))
    validations: list[Row] = field(default_factory=list)
    trends: Trends = field(default_factory=Trends)
    step: int = 0


def read_curves(run: Path) -> Curves:
    curves = Curves()
    for row in read_rows(run / LOG):
        curves.step = row["step"]
        if "loss" in row:
            curves.trends.add(row)
        elif any(name.startswith("val/") and not name.startswith("val/probes/") for name in row):
            curves.validations.append(row)
        for name in ("loss", *PANELS):
            if name in row:
                curves.points[name].append((row["step"], row[name]))
    return curves


def plot(runs: dict[str, Curves], path: Path) -> None:
    """Writes a PNG, whatever the name of `path` is."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 6.5))
    legend_rows = math.ceil(min(len(runs), 24) / 4)
    figure.subplots_adjust(left=0.05, bottom=0.08, right=0.98, top=0.93 - 0.035 * legend_rows, wspace=0.2, hspace=0.18)
    for axes, (name, title) in zip(figure.subplots(2, 3, sharex=True).flat, PANELS.items(), strict=True):
        for number, curves in enumerate(runs.values()):
            style: dict[str, Any] = {
                "color": f"C{number % 10}",
                "linestyle": ("-", "--", ":")[number // 10 % 3],
                "linewidth": 1.2,
            }
            if name == "loss_ema" and len(runs) == 1:
                axes.plot(*zip(*curves.points["loss"], strict=True), alpha=0.25, **style)
            axes.plot(
                *zip(*curves.points[name], strict=True),
                marker="o" if name == "val/loss" else "",
                markersize=3,
                **style,
            )
        axes.set_title(title, fontsize=10, y=1)
        axes.grid(alpha=0.25)
        if name in ("grad_norm", "grad_dead_pct", "lr", "tokens_per_s"):
            axes.set_ylim(bottom=0)
    figure.supxlabel("step", fontsize=10)
    legend = figure.legend(figure.axes[2].lines, list(runs), loc="upper center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a run's name may have dollar signs
    figure.savefig(path, format="png", dpi=100)
