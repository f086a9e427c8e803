"""`compare`: runs side by side."""

import math
from pathlib import Path
from typing import Any

import yaml

from stillhouse import console
from stillhouse.errors import UserError
from stillhouse.health.curves import Curves, plot, read_curves
from stillhouse.recipe import flatten

HIGHER_IS_BETTER = ("r2", "cosine", "centred_cosine", "first_cosine", "top1")
HEALTH = ("tokens_per_s", "step_ms_mean", "loss_ema", "loss_verdict", "grad_norm_verdict", "skipped")


def compare(folders: list[Path], picture: Path) -> None:
    folders = list(dict.fromkeys(folders))
    for folder in folders:
        if not (folder / "recipe.yaml").is_file():
            raise UserError(f"{folder} is not a run's folder: it has no recipe.yaml")
    unique = len({folder.resolve().name for folder in folders}) == len(folders)
    runs = {folder.resolve().name if unique else str(folder): read_curves(folder) for folder in folders}
    recipes = [flatten(yaml.safe_load((folder / "recipe.yaml").read_bytes())) for folder in folders]

    differing = [row for row in _side_by_side(recipes) if row[0] != "out" and any(value != row[1] for value in row[1:])]
    console.table(["", *runs], differing + _side_by_side([_results(curves) for curves in runs.values()]))
    losses = {
        name: loss for name, curves in runs.items() if (loss := _results(curves).get("best val/loss")) is not None
    }
    if len(losses) > 1:
        console.say(f"Lowest validation loss: {min(losses, key=losses.__getitem__)}")
    plot(runs, picture)
    console.say(f"Curves: {picture}")


def _side_by_side(columns: list[dict[str, Any]]) -> list[list[Any]]:
    return [
        [key, *(column.get(key) for column in columns)]
        for key in dict.fromkeys(key for column in columns for key in column)
    ]


def _results(curves: Curves) -> dict[str, Any]:
    results: dict[str, Any] = {"step": curves.step}
    for key, value in (curves.validations[-1] if curves.validations else {}).items():
        if key.count("/") == 1 and key.startswith("val/"):
            best = max if key.removeprefix("val/") in HIGHER_IS_BETTER else min
            sound = [row[key] for row in curves.validations if math.isfinite(row.get(key, math.nan))]
            results |= {f"final {key}": value, f"best {key}": best(sound, default=None)}
    summary = curves.trends.summary()
    return results | {key: summary[key] for key in HEALTH}
