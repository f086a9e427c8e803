"""A run's summary.json, and what it comes to in plain words."""

from pathlib import Path
from typing import NotRequired, cast

from typing_extensions import TypedDict

from stillhouse import console
from stillhouse.files import storage
from stillhouse.files.stored_json import Total
from stillhouse.migrations import records
from stillhouse.tasks.base import Metrics
from stillhouse.tasks.main_metric import MainMetric

WHAT_TO_TRY = "Try a lower optim.lr, fewer steps or more data."


class Summary(TypedDict):
    """What summary.json holds."""

    step: int
    steps: int
    finished: bool
    exported_step: int | None  # the one that model/ holds
    val: Metrics  # of that step, or else of the last
    val_at_start: Metrics
    val_at_end: Metrics
    health: Metrics


class _Health(TypedDict):
    steps: Total
    skipped: Total


class _StoredSummary(TypedDict):
    step: Total
    steps: Total
    finished: bool
    exported_step: NotRequired[Total | None]
    val: Metrics
    val_at_start: Metrics
    val_at_end: NotRequired[Metrics]
    health: _Health


def read_summary(path: Path) -> Summary:
    return cast(Summary, records.summary(storage.read_json(path, _StoredSummary)))


def tell_outcome(summary: Summary, metric: MainMetric) -> None:
    """Says whether training helped, by the model that the user gets."""
    start, now, end, exported = (
        summary["val_at_start"],
        summary["val"],
        summary["val_at_end"],
        summary["exported_step"],
    )
    if metric.value(now) is None:
        if summary["finished"]:
            console.say("This run has no validation set, so nothing shows whether training helped.", "bold")
        return
    has_improved = metric.cost(now) < metric.cost(start)
    if metric.value(start) is None:
        console.say(f"The {metric.change(start, now)}.", "bold")
    elif has_improved:
        console.say(f"Training improved the model: its {metric.change(start, now)}.", "bold")
    else:
        console.say(f"Training did not improve the model: its {metric.change(start, now)}.", "bold yellow")
    is_earlier = exported not in (None, summary["step"])
    if is_earlier:
        held = f"step {exported:,}" if exported else "the start"
        last = console.number(metric.value(end))
        console.say(f"By the last step, {summary['step']:,}, it was {last}, so the model is that of {held}.")
    if is_earlier or not has_improved:
        console.say(WHAT_TO_TRY)
