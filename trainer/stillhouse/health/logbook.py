"""A run's record: metrics.csv, log.jsonl and wandb. Only rank 0 writes it."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from stillhouse import storage
from stillhouse.errors import Failure
from stillhouse.health import step_files
from stillhouse.health.tracking import Tracking
from stillhouse.recipe import Recipe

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


class Logbook:
    def __init__(self, recipe: Recipe, run_id: str, group: str, step: int, origin: Path | None) -> None:
        """Continues after `step`, from the record of the run folder `origin`, or starts afresh without one."""
        self.folder = Path(recipe.out)
        self._delivered = self.folder / "wandb" / f"delivered-{run_id}"
        for name in (METRICS, LOG):
            if origin and (origin / name).exists() and origin.resolve() != self.folder.resolve():
                shutil.copyfile(origin / name, self.folder / name)
            (self.folder / name).touch()
            step_files.cut_after(self.folder / name, step if origin else -1)
        self._step, self._tracking = step, Tracking(recipe, run_id, group)
        for row in reversed(self._undelivered()):
            self._tracking.log(row)

    def _undelivered(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        delivered, covered = -1, 0.0
        with suppress(OSError, ValueError):
            delivered = int(self._delivered.read_text())
        for line in step_files.lines_backwards(self.folder / LOG):
            row = json.loads(line)
            if row["step"] <= delivered or covered > RESEND_MS or len(rows) == RESEND_ROWS:
                break
            rows.append(row)
            covered += row.get("step_ms", 0)
        return rows

    def write(self, step: int, row: dict[str, Any]) -> None:
        """A row with a loss is a training step; any other is a validation."""
        self._step, row = step, {"step": step} | row
        try:
            if "loss" in row:
                step_files.append_csv(self.folder / METRICS, COLUMNS, row)
            step_files.append_json(self.folder / LOG, step, row)
        except OSError as error:  # a full disk's error names no file
            raise Failure(f"writing the metrics to {self.folder} failed (checkpoints are intact): {error}") from None
        self._tracking.log(row)

    def sync(self) -> None:
        """Before a checkpoint, so that no checkpoint is ahead of the record."""
        for name in (METRICS, LOG):
            storage.sync(self.folder / name)

    def close(self, summary: dict[str, Any], failed: bool = False) -> None:
        if self._tracking.finish(summary, failed):
            with suppress(OSError):
                self._delivered.write_text(str(self._step))
