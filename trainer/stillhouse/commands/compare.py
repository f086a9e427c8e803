"""`compare`: runs side by side."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse import console
from stillhouse.engine.checkpoints import Checkpoints
from stillhouse.errors import UserError
from stillhouse.files import ownership
from stillhouse.health.curves import Curves, plot, read_curves
from stillhouse.recipe.loading import read_recipe_file
from stillhouse.recipe.schema import flatten
from stillhouse.tasks import lookup
from stillhouse.tasks.base import Metrics, Task
from stillhouse.tasks.main_metric import BUNDLED, MainMetric
from stillhouse.training.summary import WHAT_TO_TRY, read_summary

HEALTH = ("tokens_per_s", "loss_verdict", "grad_norm_verdict")
MORE_HEALTH = ("step_ms_mean", "loss_ema", "skipped")
# With these, the output fits 24 lines of 80 characters.
MOST_RUNS, MOST_COLUMNS, MOST_KEYS, CELL = 6, 3, 4, 15
INCIDENTAL = ("cache_dir", "checkpoint.", "log.", "train.threads", "train.micro_batch_tokens", "train.stop_at")


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    folder: Path
    recipe: dict[str, Any]
    curves: Curves
    exported_step: int | None
    at_stop: Metrics  # where it was stopped between two validations; the log lacks that one

    @property
    def kind(self) -> type[Task]:
        """A user's own task is not imported for this."""
        task = str(self.recipe.get("task"))
        return lookup.task_class(task) if task in lookup.built_in() else Task

    @property
    def validations(self) -> dict[int, Metrics]:
        """Those on the validation set that it used last, by step."""
        rows = self.curves.validations
        comparable = [row for row in rows if row.get("val_set") in (None, rows[-1].get("val_set"))]
        logged = {row["step"]: _metrics(row) for row in comparable}
        return logged | {self.curves.step: self.at_stop} if self.at_stop else logged

    @property
    def now(self) -> Metrics:
        """The validation of its model, or else its last."""
        found = self.validations
        return found.get(max(found, default=0) if self.exported_step is None else self.exported_step, {})

    @property
    def metric(self) -> MainMetric:
        return self.kind.main_metric(self.now)

    @property
    def cost(self) -> float:
        return self.metric.cost(self.now)

    @property
    def has_gone_wrong(self) -> bool:
        is_earlier = self.exported_step not in (None, self.curves.step)
        start = self.validations.get(0)
        return is_earlier or bool(start and len(self.validations) > 1 and self.cost >= self.metric.cost(start))


def compare(folders: list[Path], picture: Path, everything: bool = False) -> None:
    folders = list(dict.fromkeys(folders))
    picture = picture / "compare.png" if picture.is_dir() else picture
    if ownership.is_theirs(picture):
        raise ownership.refuse(picture, "move it, or name another file with --to")
    unique = len({folder.resolve().name for folder in folders}) == len(folders)
    runs = [_read(folder.resolve().name if unique else str(folder), folder) for folder in folders]

    best_first = sorted(runs, key=lambda run: run.cost)
    for run in best_first if everything else best_first[:MOST_RUNS]:
        console.say(_outcome(run))
    if any(run.has_gone_wrong for run in runs):
        console.say(f"Where it got worse: {WHAT_TO_TRY.lower()}")
    _rank(runs)
    console.say()
    if everything:
        console.table(["", *(run.name for run in runs)], _differing(runs) + _figures(runs, everything=True))
    else:
        _short_table([run for run in runs if run in best_first[:MOST_COLUMNS]])
        console.say(f"--all shows every {'run, ' if len(runs) > MOST_COLUMNS else ''}key and figure.")
    with ownership.rewriting(picture, if_theirs="move") as draft:
        plot({run.name: run.curves for run in runs}, draft)
    console.say(f"Curves: {picture}")


def _read(name: str, folder: Path) -> Run:
    recipe, curves = _read_recipe(folder), read_curves(folder)
    try:
        summary = read_summary(folder / "summary.json")
    except (OSError, UserError):
        return Run(name, folder, recipe, curves, None, {})
    is_stopped = not summary["finished"] and summary["step"] == curves.step
    at_stop = _metrics(flatten({"val": summary["val"]}, separator="/")) if is_stopped else {}
    return Run(name, folder, recipe, curves, summary["exported_step"], at_stop)


def _read_recipe(folder: Path) -> dict[str, Any]:
    if not (path := folder / "recipe.yaml").is_file():
        raise UserError(f"{folder} is not a run's folder: it has no recipe.yaml")
    if ownership.is_theirs(path) and (checkpoints := Checkpoints(folder).all()):  # an edited one is not kept up to date
        return flatten(checkpoints[-1].info["recipe"])
    return flatten(read_recipe_file(path))


def _metrics(row: dict[str, Any]) -> Metrics:
    """A row of the log as a validation. Of its groups, only the bundled test set is kept."""
    numbers = {key: value for key, value in row.items() if not isinstance(value, list)}
    found = {key.removeprefix("val/"): value for key, value in numbers.items() if key.startswith("val/")}
    return {key: value for key, value in found.items() if "/" not in key or key.startswith(f"{BUNDLED}/")}


def _outcome(run: Run) -> str:
    change = run.metric.change(run.validations.get(0, {}), run.now) if run.now else "not validated"
    if run.exported_step is None:
        return f"{run.name}: {change} (unfinished, step {run.curves.step:,})"
    if run.exported_step != run.curves.step:
        return f"{run.name}: {change} (step {run.exported_step:,}, then worse)"
    return f"{run.name}: {change}"


def _validation_sets(runs: list[Run]) -> list[str]:
    """A name for each run's. A log without one is known by the fingerprint of all its data."""
    fingerprints = [run.curves.validations[-1].get("val_set") if run.curves.validations else "none" for run in runs]
    if all(fingerprints):
        return list(map(str, fingerprints))
    newest = [Checkpoints(run.folder).all()[-1:] for run in runs]
    return [str(found[0].info["fingerprints"]["data"]) if found else str(i) for i, found in enumerate(newest)]


def _rank(runs: list[Run]) -> None:
    """Only among runs whose metrics measure the same thing."""
    groups: dict[str, list[Run]] = defaultdict(list)
    for run, fingerprint in zip(runs, _validation_sets(runs), strict=True):
        if run.cost < math.inf:
            groups[fingerprint].append(run)
    names = [", ".join(run.name for run in group) for group in groups.values()]
    if len(groups) > 1:
        listing = " | ".join(names)
        console.warn(f"these runs were validated on different examples or losses, so they do not compare: {listing}")
    for group, listing in zip(groups.values(), names, strict=True):
        if len(group) > 1:
            best, among = min(group, key=lambda run: run.cost), f" among {listing}" if len(groups) > 1 else ""
            most = "Highest" if best.metric.higher_is_better else "Lowest"
            console.say(f"{most} {best.metric.name}{among}: {best.name}")


def _short_table(runs: list[Run]) -> None:
    keys = [row for row in _differing(runs) if not row[0].startswith(INCIDENTAL)]
    rows = keys[:MOST_KEYS] + _figures(runs, everything=False)
    console.table(["", *(_cut(run.name) for run in runs)], [[name, *map(_cut, cells)] for name, *cells in rows])


def _cut(value: object) -> str:
    """Names and paths differ most at their ends."""
    text = console.number(value)
    return text if len(text) <= CELL else f"...{text[3 - CELL :]}"


def _side_by_side(columns: list[dict[str, Any]]) -> list[list[Any]]:
    return [
        [key, *(column.get(key) for column in columns)]
        for key in dict.fromkeys(key for column in columns for key in column)
    ]


def _differing(runs: list[Run]) -> list[list[Any]]:
    rows = _side_by_side([run.recipe for run in runs])
    return [row for row in rows if row[0] != "out" and any(value != row[1] for value in row[1:])]


def _figures(runs: list[Run], everything: bool) -> list[list[Any]]:
    return _side_by_side([_figures_of(run, everything) for run in runs])


def _figures_of(run: Run, everything: bool) -> dict[str, Any]:
    figures: dict[str, Any] = {"step": run.curves.step}
    validations, maximised = list(run.validations.values()), _maximised(run)
    for name, value in validations[-1].items() if validations else ():
        if name in run.metric.beside or (name.startswith(f"{BUNDLED}/") and name != run.metric.key):
            figures[f"final val/{name}"] = value
        elif everything or name == run.metric.key:
            best = max if name in maximised else min
            sound = [val[name] for val in validations if math.isfinite(val.get(name, math.nan))]
            figures |= {f"final val/{name}": value, f"best val/{name}": best(sound, default=None)}
    health = run.curves.trends.summary()
    return figures | {name: health[name] for name in (HEALTH + MORE_HEALTH if everything else HEALTH)}


def _maximised(run: Run) -> list[str]:
    """The metrics for which higher is better."""
    checkpoints = Checkpoints(run.folder).all()
    noted = checkpoints[-1].info["higher_is_better"] if checkpoints and run.kind is Task else []
    return [*run.kind.higher_is_better, *noted]
