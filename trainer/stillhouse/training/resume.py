"""Where a run starts: choosing the checkpoint, and bringing the loop to its state."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stillhouse import console, ownership, storage
from stillhouse.corpus.sampler import Sampler
from stillhouse.engine import generators
from stillhouse.engine.checkpoints import Checkpoint, Checkpoints, Fingerprints, RunInfo, open_checkpoint
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.schedule import Schedule
from stillhouse.errors import UserError
from stillhouse.health.logbook import LOG, METRICS
from stillhouse.recipe.schema import Recipe, flatten
from stillhouse.training import changes
from stillhouse.training.loop import Loop
from stillhouse.training.summary import Summary, read_summary


def find_candidates(recipe: Recipe, ranks: Ranks) -> list[Checkpoint]:
    """The sound checkpoints that the run could start from, the preferred one first."""
    with ranks.together("looking for checkpoints"):
        folders = [checkpoint.folder for checkpoint in _search(recipe)] if ranks.main else []
    return [Checkpoint(folder) for folder in ranks.gather(folders)[0]]


def _search(recipe: Recipe) -> list[Checkpoint]:
    own = Checkpoints(Path(recipe.out))
    own.clear_temporary()
    if not recipe.checkpoint.resume_from:
        newest = own.newest_sound(set_aside=True)
        return [newest] if newest and newest.step else []  # with only its start saved, it begins again with any recipe
    named, candidates = Path(recipe.checkpoint.resume_from), []
    with suppress(UserError):  # the user may have named a checkpoint because none of the run's own is sound
        newest = own.newest_sound(set_aside=True)
        if newest and _began_from(newest, named):
            candidates.append(newest)
    if named.exists() or not candidates:  # a run that has saved can do without the checkpoint that it began from
        candidates.append(open_checkpoint(named))
    return candidates


def _began_from(checkpoint: Checkpoint, named: Path) -> bool:
    """Rerunning a command with `resume_from` continues the run that it began."""
    old = checkpoint.info["recipe"]["checkpoint"]["resume_from"]
    return bool(old) and named.resolve() in (Path(old).resolve(), Path(checkpoint.info["directory"], old).resolve())


def has_new_defaults(candidates: list[Checkpoint]) -> bool:
    """A run keeps the defaults that it began with."""
    return not candidates or candidates[0].info.get("new_defaults", False)


def with_its_split(recipe: Recipe, candidates: list[Checkpoint]) -> Recipe:
    """A run keeps the split and the date that it began with, unless the user writes others."""
    if not candidates:
        return recipe
    begun = flatten(candidates[0].info["recipe"])
    return recipe.updated({key: begun[key] for key in ("data.split_by", "data.date") if not recipe.given(key)})


def refuse_early(recipe: Recipe, candidates: list[Checkpoint]) -> None:
    """Call it before a teacher spends hours on a cache, for a recipe that would then be refused."""
    found = [changes.stated_conflicts(recipe, checkpoint) for checkpoint in candidates]
    if found and all(found) and not recipe.checkpoint.allow_changes:
        raise changes.refuse(found[-1], candidates[-1])


def with_own_bpe(recipe: Recipe, candidates: list[Checkpoint]) -> Checkpoint | None:
    """A checkpoint whose run trained the tokenizer that this recipe asks for. The run goes on with that one."""
    size = recipe.model.bpe_size
    return next((found for found in candidates if size and found.info["recipe"]["model"]["bpe_size"] == size), None)


@dataclass(frozen=True)
class Start:
    recipe: Recipe  # with its warm-up fitted to the run
    schedule: Schedule
    checkpoint: Checkpoint | None  # the one to go on from


def plan_start(recipe: Recipe, sampler: Sampler, fingerprints: Fingerprints, candidates: list[Checkpoint]) -> Start:
    if not candidates:
        return _from_the_first_step(recipe, recipe.train.steps or sampler.steps_left())
    as_begun = _with_its_warm_up(recipe, candidates[0])
    schedule = Schedule.of(as_begun.optim, count_steps(as_begun, sampler, fingerprints, candidates))

    newest, named = candidates[0], recipe.checkpoint.resume_from
    is_own = not named or len(candidates) > 1
    if (
        is_own
        and not recipe.checkpoint.allow_changes
        and changes.only_lengthens(as_begun, fingerprints, schedule, newest)
    ):
        afresh = _from_the_first_step(recipe, schedule.steps)
        finished = newest.step >= newest.schedule.steps
        if finished and not named and afresh.schedule.warmup_steps > schedule.warmup_steps:
            console.say("The longer run has a longer warm-up, so it starts from the first step")
            return afresh
        candidates = [*_before_the_decay(as_begun, schedule, newest), *candidates]
    return Start(as_begun, schedule, choose(as_begun, fingerprints, schedule, candidates))


def _from_the_first_step(recipe: Recipe, steps: int) -> Start:
    """The default warm-up takes at most half of the run."""
    if not recipe.given("optim.warmup_steps"):
        recipe = recipe.updated({"optim.warmup_steps": min(recipe.optim.warmup_steps, steps // 2)})
    return Start(recipe, Schedule.of(recipe.optim, steps), None)


def _with_its_warm_up(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """A run that has begun with a default warm-up keeps it."""
    begun = checkpoint.schedule
    fitted = _from_the_first_step(recipe, begun.steps).schedule
    was_default = checkpoint.info.get("fitted_warm_up") or begun.warmup_steps == fitted.warmup_steps
    if was_default and not recipe.given("optim.warmup_steps"):
        return recipe.updated({"optim.warmup_steps": begun.warmup_steps})
    return recipe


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


def count_steps(recipe: Recipe, sampler: Sampler, fingerprints: Fingerprints, candidates: list[Checkpoint]) -> int:
    """Turning epochs into steps walks through the data, so a resume takes the count from its checkpoint."""
    if recipe.train.steps:
        return recipe.train.steps
    for checkpoint in candidates:
        same_epochs = checkpoint.info["recipe"]["train"]["epochs"] == recipe.train.epochs
        if same_epochs and not changes.conflicts(recipe, fingerprints, checkpoint.schedule, checkpoint):
            return checkpoint.schedule.steps
    return sampler.steps_left()


def choose(
    recipe: Recipe, fingerprints: Fingerprints, schedule: Schedule, candidates: list[Checkpoint]
) -> Checkpoint | None:
    """The first candidate that the recipe continues unchanged; or, if changes are allowed, the last."""
    conflicts = [changes.conflicts(recipe, fingerprints, schedule, checkpoint) for checkpoint in candidates]
    index = conflicts.index([]) if [] in conflicts else -1
    chosen, found = candidates[index], conflicts[index]
    out, allowed = Path(recipe.out), recipe.checkpoint.allow_changes
    if found and not allowed:
        raise changes.refuse(found, chosen)
    if chosen.run != out.resolve() and Checkpoints(out).all() and not allowed:
        if len(candidates) > 1:
            raise changes.refuse(conflicts[0], candidates[0])
        raise UserError(f"{out} holds another run than that of {chosen.folder}; set `out` to a new folder")
    return chosen


def warn_of_changes(recipe: Recipe, fingerprints: Fingerprints, schedule: Schedule, checkpoint: Checkpoint) -> None:
    if found := changes.conflicts(recipe, fingerprints, schedule, checkpoint):
        console.warn("going on although the run has changed:" + "".join(f"\n  {line}" for line in found))


def require_same_split(recipe: Recipe, info: RunInfo, checkpoint: Checkpoint) -> None:
    """Under a template that prints the date, a split by tokens comes out otherwise each day, with one fingerprint."""
    has_moved = checkpoint.info.get("val_set", info["val_set"]) != info["val_set"]
    if recipe.data.split_by == "tokens" and has_moved and not recipe.checkpoint.allow_changes:
        raise changes.refuse(["its validation set; put the run's own tokens-… folder back into cache_dir"], checkpoint)


def has_other_data(checkpoint: Checkpoint, info: RunInfo) -> bool:
    """Then the data is read from its start, and `train.epochs` counts from there."""
    old = checkpoint.info
    return old["fingerprints"]["data"] != info["fingerprints"]["data"] or old["shares"] != info["shares"]


def finished_summary(
    recipe: Recipe, schedule: Schedule, checkpoint: Checkpoint | None, info: RunInfo
) -> Summary | None:
    """The run's summary, if there is nothing left to train or to export."""
    out = Path(recipe.out)
    if not checkpoint or checkpoint.run != out.resolve() or checkpoint.step < schedule.steps:
        return None
    if recipe.train.epochs and has_other_data(checkpoint, info):
        return None
    path = out / "summary.json"
    if not path.exists() or ownership.is_theirs(path) or not ownership.Export(out / "model").is_whole():
        return None
    summary = read_summary(path)
    updated = summary["health"]["skipped"] < summary["health"]["steps"]
    is_exported = summary["exported_step"] is not None
    return summary if is_exported and summary["step"] == checkpoint.step and updated else None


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
    if ranks.rank < int(old["hardware"]["ranks"]):
        checkpoint.restore_generators(ranks.rank, ranks.device)

    console.say(f"Resuming from {checkpoint.folder}")
    if found := changes.rounding_changes(recipe, loop.info["hardware"], checkpoint):
        console.say(
            f"This is not bit-exact ({'; '.join(found)}). Each step keeps its examples, and the optimizer its state"
        )
