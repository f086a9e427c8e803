"""A run's folder: holding it, making sure that nothing of the user's is in the way, and its small files."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from stillhouse import console
from stillhouse.engine.checkpoints import Checkpoint, Checkpoints
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.run_info import WandbId
from stillhouse.errors import UserError, first_line
from stillhouse.files import disks, ownership, storage
from stillhouse.health import logbook
from stillhouse.health.curves import plot, read_curves
from stillhouse.health.step_files import read_rows
from stillhouse.health.tracking import callers_run_id
from stillhouse.recipe.loading import dump_recipe
from stillhouse.recipe.schema import Recipe
from stillhouse.training.loop import Loop

WAY_OUT = "move it, or set `out` to a new folder"
WANDB_ID = "wandb/id.json"


@contextmanager
def holding(recipe: Recipe, ranks: Ranks) -> Iterator[None]:
    """Holds the run's folder against other jobs. The system lets go of it when this one dies."""
    out = Path(recipe.out)
    for folder in (out, Path(recipe.cache_dir)):
        ranks.check_shared(folder)
    with ExitStack() as held:
        with ranks.together(f"opening {out}"):
            if ranks.main:
                held.enter_context(_lock(out))
                _require_room(recipe)
        yield


def _lock(out: Path) -> AbstractContextManager[object]:
    try:
        return disks.lock(out / "run").acquire(timeout=0)
    except Timeout:
        raise UserError(f"another job is running in {out}; wait for it, or set `out` to another folder") from None
    except (NotADirectoryError, FileExistsError, PermissionError) as error:
        raise UserError(f"out: cannot make the folder {out}: {error.strerror}") from None


def _require_room(recipe: Recipe) -> None:
    """Refuses to write over the run's own inputs, or to begin a run among files that have the names of its own."""
    out = Path(recipe.out)
    inputs = [recipe.model.name, recipe.model.tokenizer, recipe.teacher.origin]
    if clash := [name for name in inputs if name and Path(name).resolve().is_relative_to((out / "model").resolve())]:
        raise UserError(f"this run reads {clash[0]}, and would export to {out / 'model'}; set `out` to a new folder")
    if (out / "checkpoints").is_file():
        raise ownership.refuse(out / "checkpoints", WAY_OUT)
    if Checkpoints(out).all():
        return
    export = ownership.Export(out / "model")
    if export.ours() or export.in_the_way():
        raise UserError(f"{out} holds {out / 'model'}, but no checkpoint of the run that made it; {WAY_OUT}")
    small = [out / name for name in ("recipe.yaml", "summary.json", "curves.png")]
    if taken := [*filter(ownership.is_theirs, small), *logbook.foreign_records(out)]:
        raise ownership.refuse(taken[0], WAY_OUT)


@contextmanager
def best_effort(doing: str) -> Iterator[None]:
    """For what must never stand between the user and the model."""
    try:
        yield
    except Exception as error:
        console.warn(f"{doing} failed: {first_line(error)}")


@contextmanager
def noting_failure(record: logbook.Logbook | None) -> Iterator[None]:
    try:
        yield
    except Exception:
        if record:
            record.close({}, failed=True)
        raise


def open_record(loop: Loop, checkpoint: Checkpoint | None) -> None:
    """Makes the first changes to what the run's folder holds. Call it once nothing can be refused any more."""
    recipe, out = loop.recorded_recipe(), Path(loop.recipe.out)
    with loop.ranks.together(f"writing to {out}"):
        if loop.ranks.main:
            continued = _wandb_run_to_continue(loop, checkpoint)
            loop.info["wandb_id"] = continued or _new_wandb_id(out)
            clear_the_way(recipe, checkpoint)
            loop.checkpoints.prune(recipe.checkpoint, loop.branch_step)  # a kill may have come just after a save
            ownership.remove(out / "summary.json")
            write_recipe(recipe)
            group = f"{recipe.task}-{loop.task.corpus.fingerprint[:8]}"
            origin = checkpoint.run if checkpoint else None
            loop.logbook = logbook.Logbook(recipe, loop.info["wandb_id"], group, loop.step, origin, not continued)


def superseded_checkpoints(out: Path, checkpoint: Checkpoint | None) -> list[Path]:
    """Those in the run's folder that are of another history than the one that it continues."""
    own = Checkpoints(out)
    last = own.path(checkpoint.step).name if checkpoint and checkpoint.run == out.resolve() else ""
    return [other.folder for other in own.all() if other.folder.name > last]


def clear_the_way(recipe: Recipe, checkpoint: Checkpoint | None) -> None:
    """Sets aside what the run's folder holds of another history than the one that it continues."""
    out = Path(recipe.out)
    own = Checkpoints(out)
    has_only_its_start = own.all() == [Checkpoint(own.path(0))]
    if has_only_its_start and not checkpoint:
        ownership.discard(own.path(0))
    if others := superseded_checkpoints(out, checkpoint):
        aside = storage.unused(out / "superseded")
        (aside / "checkpoints").mkdir(parents=True)
        for name in ("recipe.yaml", "summary.json", "curves.png", logbook.METRICS, logbook.LOG):
            if (out / name).is_file():
                shutil.copy(out / name, aside)
        ownership.Export(out / "model").move_to(aside / "model")
        for folder in others:  # the newest goes last, so that a kill changes no decision
            storage.set_aside(folder, aside / "checkpoints" / folder.name)
        console.say(f"What this run had made beyond its starting point is now in {aside}")


def write_recipe(recipe: Recipe) -> None:
    path = Path(recipe.out, "recipe.yaml")
    with best_effort(f"writing {path}"), ownership.rewriting(path, if_theirs="leave") as draft:
        draft.write_bytes(dump_recipe(recipe).encode())


def draw_curves(out: Path) -> None:
    path = out / "curves.png"
    with best_effort(f"drawing {path}"), ownership.rewriting(path, if_theirs="leave") as draft:
        plot({out.resolve().name: read_curves(out)}, draft)


def catch_up_curves(out: Path) -> None:
    """Draws the curves of a finished run that was killed after it had written its summary."""
    path = out / "curves.png"
    if not path.exists() or path.stat().st_mtime < (out / "summary.json").stat().st_mtime:
        draw_curves(out)


def _wandb_run_to_continue(loop: Loop, checkpoint: Checkpoint | None) -> str | None:
    """Its id. wandb cannot take rows back, so a run that leaves some of its steps behind becomes a new one there."""
    out = Path(loop.recipe.out)
    noted = _noted_wandb_id(out)
    if not checkpoint:
        with suppress(OSError):  # the same run, killed before its first checkpoint
            return noted if (out / "recipe.yaml").read_bytes() == dump_recipe(loop.recorded_recipe()).encode() else None
        return None
    if checkpoint.run != out.resolve() or superseded_checkpoints(out, checkpoint):
        return None
    if checkpoint.schedule != loop.schedule and any(row["step"] > loop.step for row in read_rows(out / logbook.LOG)):
        return None
    return noted or checkpoint.info["wandb_id"]


def _new_wandb_id(out: Path) -> str:
    """The one in WANDB_RUN_ID, unless this folder or the calling program has used it."""
    taken = (_noted_wandb_id(out), callers_run_id())
    wanted = os.environ.get("WANDB_RUN_ID")
    run_id = wanted if wanted and wanted not in taken else uuid.uuid4().hex[:8]
    with best_effort(f"writing {out / WANDB_ID}"), ownership.rewriting(out / WANDB_ID, if_theirs="leave") as draft:
        draft.write_bytes(storage.json_bytes(run_id))
    return run_id


def _noted_wandb_id(out: Path) -> str | None:
    path = out / WANDB_ID
    return storage.read_json(path, WandbId) if path.is_file() and not ownership.is_theirs(path) else None
