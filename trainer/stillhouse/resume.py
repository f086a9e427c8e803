"""Where a run starts: choosing the checkpoint, and bringing the loop to its state."""

import shutil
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
from stillhouse.tasks.teaching import teacher_must_run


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
        found = [newest] if newest and _began_from(newest, Path(named)) else []
    return found if found and not Path(named).exists() else [*found, open_checkpoint(Path(named))]


def _began_from(checkpoint: Checkpoint, named: Path) -> bool:
    """Rerunning a command with `resume_from` continues the run that it began."""
    old = checkpoint.info["recipe"]["checkpoint"]["resume_from"]
    return bool(old) and named.resolve() in (Path(old).resolve(), Path(checkpoint.info["directory"], old).resolve())


def refuse_early(recipe: Recipe, candidates: list[Checkpoint]) -> None:
    """Before a teacher spends hours on a cache for a recipe that would then be refused."""
    found = [changes.stated_conflicts(recipe, checkpoint) for checkpoint in candidates]
    if found and all(found) and not recipe.checkpoint.allow_changes and teacher_must_run(recipe):
        raise changes.refuse(found[-1], candidates[-1])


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
    """The first that the recipe continues unchanged. Failing that, and if allowed, the one that it names."""
    if not candidates:
        return None
    conflicts = [changes.conflicts(recipe, fingerprints, schedule, checkpoint) for checkpoint in candidates]
    chosen, found = next(
        (pair for pair in zip(candidates, conflicts, strict=True) if not pair[1]), (candidates[-1], conflicts[-1])
    )
    out, allowed = Path(recipe.out), recipe.checkpoint.allow_changes
    if found and not allowed:
        raise changes.refuse(found, chosen)
    if chosen.run != out.resolve() and Checkpoints(out).all() and not allowed:
        if len(candidates) > 1:
            raise changes.refuse(conflicts[0], candidates[0])
        raise UserError(f"{out} holds another run than that of {chosen.folder}; set `out` to a new folder")
    if found:
        console.warn("going on although the run has changed:" + "".join(f"\n  {line}" for line in found))
    return chosen


def is_finished(recipe: Recipe, schedule: Schedule, checkpoint: Checkpoint | None) -> bool:
    out = Path(recipe.out)
    if not (
        checkpoint and checkpoint.run == out.resolve() and (out / "summary.json").exists() and (out / "model").is_dir()
    ):
        return False
    summary = storage.read_json(out / "summary.json")
    return summary["finished"] and summary["step"] == checkpoint.step >= schedule.steps


def clear_the_way(recipe: Recipe, checkpoint: Checkpoint) -> None:
    """Sets aside what the run's folder holds of another history than the one that it continues."""
    out = Path(recipe.out)
    own = Checkpoints(out)
    last = own.path(checkpoint.step).name if checkpoint.run == out.resolve() else ""
    if others := [other.folder for other in own.all() if other.folder.name > last]:
        aside = storage.unused(out / "superseded")
        (aside / "checkpoints").mkdir(parents=True)
        for file in filter(Path.is_file, out.iterdir()):
            shutil.copy(file, aside)
        for folder in [*out.glob("model"), *others]:  # the newest goes last, so that a kill changes no decision
            shutil.move(folder, aside / folder.relative_to(out))
        console.say(f"What this run had made beyond that checkpoint is now in {aside}")
    own.prune(recipe.checkpoint)  # a kill may have come between a save and its pruning


def restore(loop: Loop, checkpoint: Checkpoint) -> None:
    """All but the weights, which are loaded before the back end takes them."""
    recipe, ranks, old, parts = loop.recipe, loop.ranks, checkpoint.info, dict(loop.parts)
    if old["recipe"]["optim"]["name"] == recipe.optim.name:
        checkpoint.load_optimizer(loop.backend)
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
