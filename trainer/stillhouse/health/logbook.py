"""A run's record: metrics.csv, log.jsonl and wandb. Only rank 0 writes it, and no fault in it stops the run."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stillhouse import console
from stillhouse.errors import Failure
from stillhouse.files import disks, ownership
from stillhouse.health import step_files
from stillhouse.health.tracking import Tracking
from stillhouse.recipe.schema import Recipe

COLUMNS = (
    *step_files.FIRST_COLUMNS,
    "lr",
    "tokens",
    "examples",
    "epoch",
    "tokens_per_s",
    "loss_window_pct",
    "loss_scale",
    "clipped",
    "skipped",
)
METRICS, LOG = "metrics.csv", "log.jsonl"
# A killed wandb loses what it had buffered, so a resume sends the last rows again, up to this much of them.
RESEND_MS, RESEND_ROWS = 120_000, 2_000
PARSERS = {METRICS: step_files.csv_parser(COLUMNS), LOG: step_files.parse_json}


def foreign_records(folder: Path) -> list[Path]:
    """The folder's metrics.csv and log.jsonl, if something other than Stillhouse has written to them."""
    return [
        folder / name for name, parse in PARSERS.items() if step_files.size_through(folder / name, 0, parse) is None
    ]


class Logbook:
    def __init__(self, recipe: Recipe, run_id: str, group: str, step: int, origin: Path | None, is_new: bool) -> None:
        """Continues after `step`, from the record of the run folder `origin`, or starts afresh without one.

        A wandb run that `is_new` gets every earlier row.
        """
        self.folder, self._step, self._warned = Path(recipe.out), step, False
        self._delivered = self.folder / "wandb" / f"delivered-{run_id}"
        with self._harmless():
            self._cut_back(step if origin else -1, origin)
        self._tracking = Tracking(recipe, run_id, group)
        with self._harmless():
            for row in step_files.read_rows(self.folder / LOG) if is_new else self._undelivered():
                self._tracking.log(row)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """Turns a failure to write into a warning, which is given once."""
        try:
            yield
        except (OSError, Failure) as error:
            if not self._warned:
                console.warn(f"writing the metrics to {self.folder} failed, so they will have gaps: {error}")
            self._warned = True

    def _cut_back(self, step: int, origin: Path | None) -> None:
        """Makes both files end at `step`.

        A log that someone else has edited is moved aside, and its valid lines are copied into the new one. A run that
        branches from another folder copies that folder's log instead. Last, metrics.csv catches up with the log.
        """
        log, metrics = self.folder / LOG, self.folder / METRICS
        branches = origin is not None and origin.resolve() != self.folder.resolve()
        own_steps = -1 if branches else step
        edited_log = step_files.cut_after(log, own_steps, PARSERS[LOG])
        step_files.cut_after(metrics, own_steps, PARSERS[METRICS])
        earlier_log = origin / LOG if origin and branches else edited_log
        if earlier_log:
            step_files.append_json(log, (row for row in step_files.read_rows(earlier_log) if row["step"] <= step))
        last = max((row["step"] for row in step_files.read_rows(metrics, PARSERS[METRICS])), default=0)
        missing = (row for row in step_files.read_rows(log) if "loss" in row and row["step"] > last)
        step_files.append_csv(metrics, COLUMNS, missing)
        log.touch()

    def _undelivered(self) -> list[step_files.Row]:
        """The last rows of the log that wandb may not have received, oldest first."""
        delivered = -1
        with suppress(OSError, ValueError):
            delivered = int(self._delivered.read_text())
        last = deque((row for row in step_files.read_rows(self.folder / LOG) if row["step"] > delivered), RESEND_ROWS)
        rows, covered = [], 0.0
        while last and covered <= RESEND_MS:
            rows.append(last.pop())
            covered += rows[-1].get("step_ms", 0)
        return rows[::-1]

    def write(self, step: int, row: step_files.Row) -> None:
        """A row with a loss is a training step; any other is a validation."""
        self._step = step
        row = {"step": step} | row
        with self._harmless():
            step_files.append_json(self.folder / LOG, [row])
            if "loss" in row:
                step_files.append_csv(self.folder / METRICS, COLUMNS, [row])
        self._tracking.log(row)

    def sync(self) -> None:
        """Flushes both files to disk. Call it before a checkpoint, so that no checkpoint is ahead of them."""
        with self._harmless():
            for name in (METRICS, LOG):
                disks.sync(self.folder / name)

    def close(self, summary: dict[str, object], outcome: str = "", failed: bool = False) -> None:
        if self._tracking.finish(summary, outcome, failed):
            with self._harmless(), ownership.rewriting(self._delivered, if_theirs="leave") as draft:
                draft.write_text(str(self._step))
