"""Fitting a run to its length and to the device. What is found is a plan, which stands beside the recipe."""

from dataclasses import dataclass, replace

from stillhouse import console
from stillhouse.corpus.examples import Sample
from stillhouse.engine.backends.choice import require_backend_support
from stillhouse.engine.launch_config import Launch
from stillhouse.engine.meters import release_memory
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.run_info import RunInfo
from stillhouse.errors import UserError
from stillhouse.models import loading
from stillhouse.recipe.roles import TEXT
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.prepared import Prepared
from stillhouse.tasks.base import Task, open_task
from stillhouse.training import changes, memory, validation
from stillhouse.training.memory import MicroBatch
from stillhouse.training.start import Start


@dataclass(frozen=True)
class Plan:
    start: Start
    eval_every: int
    micro_batch: MicroBatch  # the first; it shrinks if the estimate was too low
    info: RunInfo  # goes into every checkpoint

    def found(self) -> dict[str, object]:
        """As the recipe's keys, for the run's record."""
        steps = {"optim.warmup_steps": self.start.schedule.warmup_steps, "train.eval_every": self.eval_every}
        return steps | self.micro_batch.as_keys()


def fit(task: Task, start: Start, ranks: Ranks) -> Plan:
    """It also cuts the task's validation set down to what the run can afford."""
    recipe, steps = task.recipe, start.schedule.steps
    if start.conflicts:
        console.warn("going on although the run has changed:" + "".join(f"\n  {line}" for line in start.conflicts))
    if windows := _validation_windows(recipe, start):
        task.validation_set = Sample(task.validation_set, windows)
    val_set = validation.validation_fingerprint(task)
    _require_same_split(task, val_set, start)
    eval_every = recipe.train.eval_every
    if not recipe.given("train.eval_every"):
        eval_every = validation.default_interval(eval_every, steps, recipe.train.batch_tokens, task.scored())
    return Plan(start, eval_every, _micro_batch(task, ranks), start.info | {"val_windows": windows, "val_set": val_set})


def require_room_in_a_step(written: Recipe) -> None:
    batch_tokens, max_len = written.train.batch_tokens, written.data.max_len
    if batch_tokens < max_len and written.given("train.batch_tokens") and written.given("data.max_len"):
        raise UserError(
            f"train.batch_tokens is {batch_tokens}, less than data.max_len ({max_len}); "
            "a step must hold the longest example"
        )


def _validation_windows(recipe: Recipe, start: Start) -> int | None:
    """How many windows of text the run validates on, or None for its whole validation set."""
    checkpoint, data = start.checkpoint, recipe.data
    if checkpoint and checkpoint.info["fingerprints"]["data"] == start.info["fingerprints"]["data"]:
        return checkpoint.info["val_windows"]  # a run keeps its validation set
    by_default = data.val_size is None and data.val_tokens is None and not recipe.given("train.eval_every")
    if recipe.data_kind == TEXT and by_default:
        return validation.default_windows(start.schedule.steps * recipe.train.batch_tokens, data.max_len)
    return None


def _require_same_split(task: Task, val_set: str, start: Start) -> None:
    """A template that prints the date, or another diffusers, can give other tokens under the same fingerprint."""
    checkpoint = start.checkpoint
    if checkpoint and checkpoint.info["val_set"] not in (None, val_set) and not task.recipe.checkpoint.allow_changes:
        what = "its validation set; put the run's own tokens-… folder back into cache_dir"
        raise changes.refuse(["the file of answers.check, or a reference" if task.exam else what], checkpoint)


def _micro_batch(task: Task, ranks: Ranks) -> MicroBatch:
    # On mixed cards, all ranks plan for the smallest and the oldest, so that they choose alike.
    recipe, longest = task.recipe, task.corpus.longest
    room = min(ranks.gather(memory.capacity(recipe, ranks.device)))
    devices = ranks.gather(memory.Device.of(ranks.device, recipe.train.precision))
    estimate = _estimate(recipe, task, ranks, min(devices, key=lambda device: device.fast_gqa), room)
    chosen = estimate.choose(room, longest)
    if (peak := estimate.peak(max(chosen.tokens, longest), chosen.checkpointing)) > room:
        console.warn(estimate.verdict(peak, room))
    return chosen


def _estimate(recipe: Recipe, task: Task, ranks: Ranks, device: memory.Device, room: float) -> memory.Estimate:
    """Refuses a job that no setting can make fit."""
    require_backend_support(ranks, quantized=loading.is_quantized(task.config))
    estimate = memory.Estimate(task, recipe, Launch.of(ranks), device, task.corpus)
    estimate.require_room(room, task.corpus.longest)
    return estimate


def dry_run(kind: type[Task], tokenised: Prepared, ranks: Ranks) -> None:
    """Makes every check that needs no teacher, before the teacher spends hours on the tokens.

    A rank that finds the cache finished does not come here, so nothing here waits for another rank.
    """
    precision = tokenised.recipe.train.precision
    in_bf16 = tokenised.recipe.updated({"train.precision": "bf16"})  # frozen weights then take half the memory
    task = open_task(kind, replace(tokenised, recipe=in_bf16), ranks.device)
    recipe = task.recipe.updated({"train.precision": precision})
    _estimate(recipe, task, ranks, memory.Device.of(ranks.device, precision), memory.capacity(recipe, ranks.device))
    with console.silenced():  # the run itself will say the same
        task.build()
        task.set_up()
    if recipe.train.gradient_checkpointing is True:
        task.recompute_activations()
    del task
    release_memory()
