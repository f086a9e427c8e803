"""Where a run starts: choosing the checkpoint, and bringing the loop to its state."""

import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from stillhouse import console, ownership, storage
from stillhouse.corpus.sampler import Sampler
from stillhouse.engine import changes, generators
from stillhouse.engine.checkpoints import Checkpoint, Checkpoints, open_checkpoint
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.schedule import Schedule
from stillhouse.errors import UserError
from stillhouse.health.logbook import LOG, METRICS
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
        newest = own.newest_sound(set_aside=True)
        return [newest] if newest else []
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


def default_warm_up(usual: int, steps: int) -> int:
    return min(usual, steps // 2)


def plan_schedule(
    recipe: Recipe, sampler: Sampler, fingerprints: dict[str, Any], candidates: list[Checkpoint]
) -> tuple[Schedule, Checkpoint | None]:
    """The run's schedule, and the checkpoint to go on from."""
    optim, usual = recipe.optim, recipe.optim.warmup_steps
    fits_warm_up = not recipe.given("optim.warmup_steps")
    if fits_warm_up and candidates:  # a run that has begun keeps the default that it began with
        begun = candidates[0].schedule
        if begun.warmup_steps == default_warm_up(usual, begun.steps) or candidates[0].info.get("fitted_warm_up"):
            optim.warmup_steps = begun.warmup_steps
    steps = count_steps(recipe, sampler, fingerprints, candidates)
    if fits_warm_up and not candidates:
        optim.warmup_steps = default_warm_up(usual, steps)
    schedule = Schedule.of(optim, steps)

    named, allowed = recipe.checkpoint.resume_from, recipe.checkpoint.allow_changes
    newest = candidates[0] if candidates and not allowed and (not named or len(candidates) > 1) else None
    if newest and changes.only_lengthens(recipe, fingerprints, schedule, newest):
        finished = newest.step >= newest.schedule.steps
        if finished and fits_warm_up and not named and optim.warmup_steps < default_warm_up(usual, steps):
            optim.warmup_steps = default_warm_up(usual, steps)
            console.say("The longer run has a longer warm-up, so it starts from the first step")
            return Schedule.of(optim, steps), None
        candidates = [*_before_the_decay(recipe, schedule, newest), *candidates]
    return schedule, choose(recipe, fingerprints, schedule, candidates)


def _before_the_decay(recipe: Recipe, schedule: Schedule, newest: Checkpoint) -> list[Checkpoint]:
    """If `newest` has left the longer schedule: the last sound checkpoint of its run that has not."""
    own = Checkpoints(Path(recipe.out))
    last_shared = own.path(changes.shared_steps(recipe, schedule, newest))
    if newest.folder.name <= last_shared.name:
        return []
    earlier = (checkpoint for checkpoint in reversed(own.all()) if checkpoint.folder.name <= last_shared.name)
    return list(
        islice((checkpoint for checkpoint in earlier if not storage.damage(checkpoint.folder, thorough=True)), 1)
    )


def count_steps(recipe: Recipe, sampler: Sampler, fingerprints: dict[str, Any], candidates: list[Checkpoint]) -> int:
    """Turning epochs into steps walks through the data, so a resume takes the count from its checkpoint."""
    if recipe.train.steps:
        return recipe.train.steps
    for checkpoint in candidates:
        old = checkpoint.schedule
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
    return chosen


def warn_of_changes(recipe: Recipe, fingerprints: dict[str, Any], schedule: Schedule, checkpoint: Checkpoint) -> None:
    if found := changes.conflicts(recipe, fingerprints, schedule, checkpoint):
        console.warn("going on although the run has changed:" + "".join(f"\n  {line}" for line in found))


def has_other_data(checkpoint: Checkpoint, info: dict[str, Any]) -> bool:
    """Then the data is read from its start, and `train.epochs` counts from there."""
    old = checkpoint.info
    return old["fingerprints"]["data"] != info["fingerprints"]["data"] or old["shares"] != info["shares"]


def finished_summary(
    recipe: Recipe, schedule: Schedule, checkpoint: Checkpoint | None, info: dict[str, Any]
) -> dict[str, Any] | None:
    """The run's summary, if there is nothing left to train or to export."""
    out = Path(recipe.out)
    if not checkpoint or checkpoint.run != out.resolve() or checkpoint.step < schedule.steps:
        return None
    if recipe.train.epochs and has_other_data(checkpoint, info):
        return None
    path = out / "summary.json"
    if not path.exists() or ownership.is_theirs(path) or not ownership.Export(out / "model").is_whole():
        return None
    summary = storage.read_json(path)
    updated = summary["health"]["skipped"] < summary["health"]["steps"]
    return summary if summary["finished"] and summary["step"] == checkpoint.step and updated else None


def clear_the_way(recipe: Recipe, checkpoint: Checkpoint | None) -> None:
    """Sets aside what the run's folder holds of another history than the one that it continues."""
    out = Path(recipe.out)
    own = Checkpoints(out)
    last = own.path(checkpoint.step).name if checkpoint and checkpoint.run == out.resolve() else ""
    if others := [other.folder for other in own.all() if other.folder.name > last]:
        aside = storage.unused(out / "superseded")
        (aside / "checkpoints").mkdir(parents=True)
        for name in ("recipe.yaml", "summary.json", "curves.png", METRICS, LOG):
            if (out / name).is_file():
                shutil.copy(out / name, aside)
        ownership.Export(out / "model").move_to(aside / "model")
        for folder in others:  # the newest goes last, so that a kill changes no decision
            storage.set_aside(folder, aside / "checkpoints" / folder.name)
        console.say(f"What this run had made beyond its starting point is now in {aside}")


def restore(loop: Loop, checkpoint: Checkpoint) -> None:
    """All but the weights, which are loaded before the back end takes them."""
    recipe, ranks, old, parts = loop.recipe, loop.ranks, checkpoint.info, dict(loop.parts)
    if old["recipe"]["optim"]["name"] == recipe.optim.name:
        checkpoint.load_optimizer(loop.backend)
    else:
        console.warn("the optimizer has changed, so its state starts afresh")
    if has_other_data(checkpoint, loop.info):
        console.warn("the data or its mix has changed, so it is read from its start")
        del parts["sampler"]
    if old.get("val_set", loop.info["val_set"]) != loop.info["val_set"]:
        del parts["validations"]  # they are of another validation set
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
