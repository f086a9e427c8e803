"""Where a run starts: its schedule, and the checkpoint that it goes on from."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from stillhouse import console
from stillhouse.corpus.sampler import Sampler
from stillhouse.engine.checkpoints import Checkpoint, Checkpoints
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.run_info import Fingerprints, RunInfo
from stillhouse.engine.schedule import Schedule
from stillhouse.errors import UserError
from stillhouse.files import ownership, storage
from stillhouse.migrations import first_runs
from stillhouse.recipe.schema import Recipe, flatten
from stillhouse.tasks import student
from stillhouse.tasks.base import Task
from stillhouse.training import changes
from stillhouse.training.changes import RunInputs
from stillhouse.training.earlier import Earlier
from stillhouse.training.summary import Summary, read_summary


@dataclass(frozen=True)
class Start:
    schedule: Schedule
    checkpoint: Checkpoint | None
    conflicts: list[str]  # the changes that `checkpoint.allow_changes` lets through
    info: RunInfo  # what goes into every checkpoint, as far as it is known yet

    @property
    def has_other_data(self) -> bool:
        """Than its checkpoint had. Then the data is read from its start, and `train.epochs` counts from there."""
        old, new = self.checkpoint.info if self.checkpoint else self.info, self.info
        return old["fingerprints"]["data"] != new["fingerprints"]["data"] or old["shares"] != new["shares"]


def find_start(task: Task, written: Recipe, earlier: Earlier, ranks: Ranks) -> Start:
    recipe, sampler = task.recipe, task.sampler()
    fingerprints = cast(Fingerprints, {"data": task.corpus.fingerprint} | student.file_fingerprints(recipe.model))
    fingerprints = first_runs.as_it_began(fingerprints, earlier.first)
    inputs = RunInputs(fingerprints, task.inputs, recipe.trusts_code)
    info: RunInfo = {
        "fingerprints": fingerprints,
        "hardware": changes.hardware(ranks),
        "shares": [share.tokens for share in sampler.mix],
        "directory": str(Path.cwd()),
        "written": sorted({*flatten(written.written()), *(earlier.first.info["written"] if earlier.first else ())}),
        "higher_is_better": list(task.higher_is_better),
    }
    steps = _count_steps(recipe, sampler, inputs, earlier.all)
    # The default warm-up takes at most half of the run.
    is_chosen = "optim.warmup_steps" in info["written"]
    warm_up = recipe.optim.warmup_steps if is_chosen else min(written.optim.warmup_steps, steps // 2)
    afresh = Start(Schedule.of(recipe.optim.model_copy(update={"warmup_steps": warm_up}), steps), None, [], info)
    if not earlier.first:
        return afresh

    schedule, candidates, own = Schedule.of(recipe.optim, steps), earlier.all, earlier.own
    if own and not recipe.checkpoint.allow_changes and changes.only_lengthens(recipe, inputs, schedule, own):
        was_cut_short = own.step >= own.schedule.steps and own.schedule.warmup_steps == own.schedule.steps // 2
        if was_cut_short and warm_up > schedule.warmup_steps and not recipe.checkpoint.resume_from:
            console.say("The longer run has a longer warm-up, so it starts from the first step")
            return afresh
        candidates = [*_before_the_decay(recipe, schedule, own), *candidates]
    conflicts = [changes.conflicts(recipe, inputs, schedule, checkpoint) for checkpoint in candidates]
    return Start(schedule, *_choose(recipe, earlier, candidates, conflicts), info)


def _count_steps(recipe: Recipe, sampler: Sampler, inputs: RunInputs, candidates: list[Checkpoint]) -> int:
    """Turning epochs into steps walks through the data, so a resume takes the count from its checkpoint."""
    if recipe.train.steps:
        return recipe.train.steps
    for checkpoint in candidates:
        same_epochs = checkpoint.info["recipe"]["train"]["epochs"] == recipe.train.epochs
        if same_epochs and not changes.conflicts(recipe, inputs, checkpoint.schedule, checkpoint):
            return checkpoint.schedule.steps
    return sampler.steps_left()


def _before_the_decay(recipe: Recipe, schedule: Schedule, newest: Checkpoint) -> list[Checkpoint]:
    """If `newest` has left the longer schedule: the last sound checkpoint of its run that has not."""
    own = Checkpoints(Path(recipe.out))
    last_shared = own.path(changes.shared_steps(recipe, schedule, newest))
    if newest.folder.name <= last_shared.name:
        return []
    for checkpoint in reversed(own.all()):
        if checkpoint.folder.name <= last_shared.name and not storage.damage(checkpoint.folder, thorough=True):
            return [checkpoint]
    return []


def _choose(
    recipe: Recipe, earlier: Earlier, candidates: list[Checkpoint], conflicts: list[list[str]]
) -> tuple[Checkpoint, list[str]]:
    """The first candidate that the recipe continues unchanged; or, if changes are allowed, the last."""
    index = conflicts.index([]) if [] in conflicts else -1
    chosen, found, out = candidates[index], conflicts[index], Path(recipe.out)
    if recipe.checkpoint.allow_changes:
        return chosen, found
    if found:
        raise changes.refuse(found, chosen)
    if chosen.run != out.resolve() and earlier.own:
        raise changes.refuse(conflicts[0], candidates[0])
    if chosen.run != out.resolve() and Checkpoints(out).all():
        raise UserError(f"{out} holds another run than that of {chosen.folder}; set `out` to a new folder")
    return chosen, found


def finished_summary(recipe: Recipe, start: Start) -> Summary | None:
    """The run's summary, if there is nothing left to train or to export."""
    out, checkpoint = Path(recipe.out), start.checkpoint
    if not checkpoint or checkpoint.run != out.resolve() or checkpoint.step < start.schedule.steps:
        return None
    if recipe.train.epochs and start.has_other_data:
        return None
    path = out / "summary.json"
    if not path.exists() or ownership.is_theirs(path) or not ownership.Export(out / "model").is_whole():
        return None
    summary = read_summary(path)
    updated = summary["health"]["skipped"] < summary["health"]["steps"]
    is_exported = summary["exported_step"] is not None
    return summary if is_exported and summary["step"] == checkpoint.step and updated else None
