"""`compare`: runs side by side."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stillhouse import console, ownership, released
from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.errors import UserError
from stillhouse.health.curves import Curves, plot, read_curves
from stillhouse.recipe.loading import read_recipe_file
from stillhouse.recipe.schema import flatten
from stillhouse.tasks import lookup

HEALTH = ("tokens_per_s", "step_ms_mean", "loss_ema", "loss_verdict", "grad_norm_verdict", "skipped")


def compare(folders: list[Path], picture: Path) -> None:
    folders = list(dict.fromkeys(folders))
    picture = picture / "compare.png" if picture.is_dir() else picture
    if ownership.is_theirs(picture) and not released.drew(picture):
        raise ownership.refuse(picture, "move it, or name another file with --to")
    recipes = list(map(_read_recipe, folders))
    unique = len({folder.resolve().name for folder in folders}) == len(folders)
    runs = {folder.resolve().name if unique else str(folder): read_curves(folder) for folder in folders}
    maximised = [_maximised(folder, str(recipe.get("task"))) for folder, recipe in zip(folders, recipes, strict=True)]
    results = list(map(_results, runs.values(), maximised))

    differing = [row for row in _side_by_side(recipes) if row[0] != "out" and any(value != row[1] for value in row[1:])]
    console.table(["", *runs], differing + _side_by_side(results))
    _rank(list(runs), results, _validation_sets(folders, list(runs.values())))
    with ownership.rewriting(picture, if_theirs="move") as draft:
        plot(runs, draft)
    console.say(f"Curves: {picture}")


def _read_recipe(folder: Path) -> dict[str, Any]:
    if not (path := folder / "recipe.yaml").is_file():
        raise UserError(f"{folder} is not a run's folder: it has no recipe.yaml")
    if ownership.is_theirs(path) and (checkpoints := Checkpoints(folder).all()):  # an edited one is not kept up to date
        return flatten(checkpoints[-1].info["recipe"])
    return flatten(read_recipe_file(path))


def _validation_sets(folders: list[Path], runs: list[Curves]) -> list[str]:
    """A name for each run's. Runs of release 0.1.0 record only the fingerprint of all their data."""
    marks = [curves.validations[-1].get("val_set") if curves.validations else "none" for curves in runs]
    if all(marks):
        return list(map(str, marks))
    newest = [Checkpoints(folder).all()[-1:] for folder in folders]
    return [str(found[0].info["fingerprints"]["data"]) if found else str(i) for i, found in enumerate(newest)]


def _rank(names: list[str], results: list[dict[str, Any]], validation_sets: list[str]) -> None:
    """Only among runs whose losses measure the same thing."""
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for name, result, mark in zip(names, results, validation_sets, strict=True):
        if result.get("best val/loss") is not None:
            groups[mark][name] = result["best val/loss"]
    if len(groups) > 1:
        listing = " | ".join(", ".join(losses) for losses in groups.values())
        console.warn(f"these runs were validated on different examples or losses, so they do not compare: {listing}")
    for losses in groups.values():
        if len(losses) > 1:
            among = f" among {', '.join(losses)}" if len(groups) > 1 else ""
            console.say(f"Lowest validation loss{among}: {min(losses, key=losses.__getitem__)}")


def _side_by_side(columns: list[dict[str, Any]]) -> list[list[Any]]:
    return [
        [key, *(column.get(key) for column in columns)]
        for key in dict.fromkeys(key for column in columns for key in column)
    ]


def _maximised(folder: Path, task: str) -> Sequence[str]:
    """The metrics for which higher is better. A user's own task is not imported for this."""
    if task in lookup.built_in():
        return lookup.task_class(task).higher_is_better
    checkpoints = Checkpoints(folder).all()
    return checkpoints[-1].info.get("higher_is_better", []) if checkpoints else []


def _results(curves: Curves, maximised: Sequence[str]) -> dict[str, Any]:
    results: dict[str, Any] = {"step": curves.step}
    last = curves.validations[-1] if curves.validations else {}
    comparable = [row for row in curves.validations if row.get("val_set") in (None, last.get("val_set"))]
    for key, value in last.items():
        if key.count("/") == 1 and key.startswith("val/"):
            best = max if key.removeprefix("val/") in maximised else min
            sound = [row[key] for row in comparable if math.isfinite(row.get(key, math.nan))]
            results |= {f"final {key}": value, f"best {key}": best(sound, default=None)}
    summary = curves.trends.summary()
    return results | {key: summary[key] for key in HEALTH}
