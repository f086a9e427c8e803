"""Where a run starts: choosing the checkpoint, and bringing the loop to its state."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from stillhouse import console, storage
from stillhouse.corpus.sampler import Sampler
from stillhouse.engine import changes, generators
from stillhouse.engine.checkpoints import Checkpoint, Checkpoints, open_checkpoint
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.schedule import Schedule
from stillhouse.errors import UserError
from stillhouse.loop import Loop
from stillhouse.recipe import Recipe


def find_candidates(recipe: Recipe, ranks: Ranks) -> list[Checkpoint]:
    """The sound checkpoints that the run could start from, the preferred one first."""
    with ranks.together("looking for checkpoints"):
        folders = [checkpoint.folder for checkpoint in _search(recipe)] if ranks.main else []
    return [Checkpoint(folder) for folder in ranks.gather(folders)[0]]


def _search(recipe: Recipe) -> list[Checkpoint]:
    out, named = Path(recipe.out), recipe.checkpoint.resume_from
    own = Checkpoints(out)
    own.clear_temporary()
    if not named:
        if newest := own.newest_sound(set_aside=True):
            return [newest]
        if (out / "model").exists():
            raise UserError(
                f"{out} holds a model but no checkpoint to go on from; set `out` to a new folder, or delete this one"
            )
        return []
    found = []
    with suppress(UserError):  # the named checkpoint may be the user's answer to just this
        newest = own.newest_sound(set_aside=True)
        # Rerunning the same command continues the run that it began.
        found = [newest] if newest and newest.info["recipe"]["checkpoint"]["resume_from"] == named else []
    return found if found and not Path(named).exists() else [*found, open_checkpoint(Path(named))]


def count_steps(recipe: Recipe, sampler: Sampler, fingerprints: dict[str, Any], candidates: list[Checkpoint]) -> int:
    """Turning epochs into steps walks through the data, so a resume takes the count from its checkpoint."""
    if recipe.train.steps:
        return recipe.train.steps
    for checkpoint in candidates:
        old = Schedule(**checkpoint.info["schedule"])
        if checkpoint.info["recipe"]["train"]["epochs"] == recipe.train.epochs and not changes.conflicts(
            recipe, fingerprints, old, checkpoint
        ):
            return old.steps
    return sampler.steps_left()


def choose(
    recipe: Recipe, fingerprints: dict[str, Any], schedule: Schedule, candidates: list[Checkpoint]
) -> Checkpoint | None:
    conflicts = [changes.conflicts(recipe, fingerprints, schedule, checkpoint) for checkpoint in candidates]
    if not all(conflicts) or not candidates:
        return next((checkpoint for checkpoint, found in zip(candidates, conflicts, strict=True) if not found), None)
    if not recipe.checkpoint.allow_changes:
        raise changes.refuse(conflicts[-1], candidates[-1])
    console.warn("going on although the run has changed:" + "".join(f"\n  {line}" for line in conflicts[0]))
    return candidates[0]


def is_finished(recipe: Recipe, schedule: Schedule, checkpoint: Checkpoint | None) -> bool:
    out = Path(recipe.out)
    if not (
        checkpoint and checkpoint.run == out.resolve() and (out / "summary.json").exists() and (out / "model").is_dir()
    ):
        return False
    summary = storage.read_json(out / "summary.json")
    return summary["finished"] and summary["step"] == checkpoint.step >= schedule.steps


def clear_the_way(recipe: Recipe, checkpoint: Checkpoint | None) -> None:
    """Sets aside the run's checkpoints that are not of the history that it continues."""
    own = Checkpoints(Path(recipe.out))
    if not checkpoint:
        return
    is_own = checkpoint.folder.resolve().parent == own.folder.resolve()
    for other in reversed(own.all()):
        if not is_own or other.folder.name > own.path(checkpoint.step).name:
            console.say(f"Moved {other.folder} to {own.set_aside(other.folder, 'superseded')}")
    own.prune(recipe.checkpoint)  # a kill may have come between a save and its pruning


def restore(loop: Loop, checkpoint: Checkpoint) -> None:
    """All but the weights, which are loaded before the back end takes them."""
    recipe, ranks, old, parts = loop.recipe, loop.ranks, checkpoint.info, dict(loop.parts)
    if old["recipe"]["optim"]["name"] == recipe.optim.name:
        checkpoint.tensors.load_optimizer(loop.backend)
    else:
        console.warn("the optimizer has changed, so its state starts afresh")
    if old["fingerprints"]["data"] != loop.info["fingerprints"]["data"] or old["shares"] != loop.info["shares"]:
        console.warn("the data or its mix has changed, so it is read from its start")
        del parts["sampler"]
    checkpoint.restore(parts)
    loop.step = checkpoint.step
    if recipe.train.epochs and recipe.checkpoint.allow_changes:  # the count of steps assumed an unchanged run
        loop.schedule = Schedule.of(recipe.optim, loop.step + loop.sampler.steps_left())
    generators.seed_rank(recipe.seed, ranks.rank, loop.step)
    if ranks.rank < old["hardware"]["ranks"]:
        checkpoint.restore_generators(ranks.rank, ranks.device)

    console.say(f"Resuming from {checkpoint.folder}")
    if found := changes.rounding_changes(recipe, loop.info["hardware"], checkpoint):
        console.say(
            f"This is not bit-exact ({'; '.join(found)}). Each step keeps its examples, and the optimizer its state"
        )
