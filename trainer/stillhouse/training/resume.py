"""Where a run starts: choosing the checkpoint, and bringing the loop to its state."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stillhouse import console, ownership, storage
from stillhouse.corpus.sampler import Sampler
from stillhouse.engine import generators
from stillhouse.engine.checkpoints import Checkpoint, Checkpoints, open_checkpoint
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.run_info import RunInfo
from stillhouse.engine.schedule import Schedule
from stillhouse.errors import UserError
from stillhouse.health.logbook import LOG, METRICS
from stillhouse.recipe.inheriting import inherit
from stillhouse.recipe.schema import Recipe, flatten
from stillhouse.stages.begun import AFRESH, Begun
from stillhouse.training import changes, kept
from stillhouse.training.changes import RunInputs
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


def as_begun(written: Recipe, earlier: Checkpoint) -> Recipe:
    """Tells the user of the keys that they have stopped writing, since those still hold."""
    recipe = inherit(written, earlier.info["recipe"], str(earlier.folder))
    now, without = recipe.flat(), written.flat()
    dropped = [key for key in earlier.info["written"] if not written.given(key) and now.get(key) != without.get(key)]
    if dropped:
        console.say(f"The run keeps what it began with: {' '.join(f'{key}={now.get(key)}' for key in dropped)}")
    return recipe


def written_keys(written: Recipe, candidates: list[Checkpoint]) -> list[str]:
    """Those that the user has given, now or in an earlier launch of the run."""
    before = candidates[0].info["written"] if candidates else []
    return sorted({*before, *flatten(written.written())})


def refuse_early(recipe: Recipe, candidates: list[Checkpoint]) -> None:
    """Call it before a teacher spends hours on a cache, for a recipe that would then be refused."""
    found = [changes.stated_conflicts(recipe, checkpoint) for checkpoint in candidates]
    if found and all(found) and not recipe.checkpoint.allow_changes:
        raise changes.refuse(found[-1], candidates[-1])


def begun_with(recipe: Recipe, candidates: list[Checkpoint]) -> Begun:
    """A run that trained its own tokenizer goes on with that one, whatever has become of the text."""
    if not candidates:
        return AFRESH
    earlier = candidates[0]
    has_own_bpe = recipe.model.bpe_size and earlier.info["recipe"]["model"]["bpe_size"] == recipe.model.bpe_size
    # A run that does not record its model's code has its tokens under a fingerprint that lacks the tokenizer's.
    lacks_code = recipe.model.trust_remote_code and "code" not in earlier.info["fingerprints"]
    inputs = kept.kept_inputs(earlier, recipe) if has_own_bpe or lacks_code else None
    return Begun(earlier.info["fingerprints"]["data"], inputs.marked_tokenizer if inputs else None)


@dataclass(frozen=True)
class Start:
    recipe: Recipe  # with its warm-up fitted to the run
    schedule: Schedule
    checkpoint: Checkpoint | None  # the one to go on from


def plan_start(
    recipe: Recipe, usual_warm_up: int | None, sampler: Sampler, inputs: RunInputs, candidates: list[Checkpoint]
) -> Start:
    """`usual_warm_up` is the default's number of steps, or None if the user has chosen one."""
    if not candidates:
        return _from_the_first_step(recipe, usual_warm_up, recipe.train.steps or sampler.steps_left())
    schedule = Schedule.of(recipe.optim, count_steps(recipe, sampler, inputs, candidates))

    newest, named = candidates[0], recipe.checkpoint.resume_from
    is_own = newest.run == Path(recipe.out).resolve() and (not named or _began_from(newest, Path(named)))
    if is_own and not recipe.checkpoint.allow_changes and changes.only_lengthens(recipe, inputs, schedule, newest):
        afresh, begun = _from_the_first_step(recipe, usual_warm_up, schedule.steps), newest.schedule
        was_cut_short = newest.step >= begun.steps and begun.warmup_steps == begun.steps // 2
        if was_cut_short and not named and afresh.schedule.warmup_steps > schedule.warmup_steps:
            console.say("The longer run has a longer warm-up, so it starts from the first step")
            return afresh
        candidates = [*_before_the_decay(recipe, schedule, newest), *candidates]
    return Start(recipe, schedule, choose(recipe, inputs, schedule, candidates))


def _from_the_first_step(recipe: Recipe, usual_warm_up: int | None, steps: int) -> Start:
    """The default warm-up takes at most half of the run."""
    if usual_warm_up is not None:
        recipe = recipe.updated({"optim.warmup_steps": min(usual_warm_up, steps // 2)})
    return Start(recipe, Schedule.of(recipe.optim, steps), None)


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


def count_steps(recipe: Recipe, sampler: Sampler, inputs: RunInputs, candidates: list[Checkpoint]) -> int:
    """Turning epochs into steps walks through the data, so a resume takes the count from its checkpoint."""
    if recipe.train.steps:
        return recipe.train.steps
    for checkpoint in candidates:
        same_epochs = checkpoint.info["recipe"]["train"]["epochs"] == recipe.train.epochs
        if same_epochs and not changes.conflicts(recipe, inputs, checkpoint.schedule, checkpoint):
            return checkpoint.schedule.steps
    return sampler.steps_left()


def choose(recipe: Recipe, inputs: RunInputs, schedule: Schedule, candidates: list[Checkpoint]) -> Checkpoint | None:
    """The first candidate that the recipe continues unchanged; or, if changes are allowed, the last."""
    conflicts = [changes.conflicts(recipe, inputs, schedule, checkpoint) for checkpoint in candidates]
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


def warn_of_changes(recipe: Recipe, inputs: RunInputs, schedule: Schedule, checkpoint: Checkpoint) -> None:
    if found := changes.conflicts(recipe, inputs, schedule, checkpoint):
        console.warn("going on although the run has changed:" + "".join(f"\n  {line}" for line in found))


def require_same_split(recipe: Recipe, info: RunInfo, checkpoint: Checkpoint) -> None:
    """A template that prints the date, or another diffusers, can give other tokens under the same fingerprint."""
    if checkpoint.info["val_set"] not in (None, info["val_set"]) and not recipe.checkpoint.allow_changes:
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
    if old["val_set"] not in (None, loop.info["val_set"]):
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
