"""Choosing the settings that the recipe left open. Each function returns a recipe with more of them decided."""

from stillhouse import console
from stillhouse.corpus.examples import Sample
from stillhouse.engine.backends.choice import require_support
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.launch_config import Launch
from stillhouse.engine.meters import release_memory
from stillhouse.engine.precision import native_precision
from stillhouse.engine.process import count_threads
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.run_info import Hardware
from stillhouse.errors import UserError
from stillhouse.models import loading
from stillhouse.recipe.loading import with_stored
from stillhouse.recipe.roles import TEXT
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.prepared import Prepared
from stillhouse.tasks.base import Task, open_task
from stillhouse.training import changes, memory, validation


def require_room_in_a_step(written: Recipe) -> None:
    batch_tokens, max_len = written.train.batch_tokens, written.data.max_len
    if batch_tokens < max_len and written.given("train.batch_tokens") and written.given("data.max_len"):
        raise UserError(
            f"train.batch_tokens is {batch_tokens}, less than data.max_len ({max_len}); "
            "a step must hold the longest example"
        )


def fit_batch(recipe: Recipe) -> Recipe:
    """By default, a step holds the longest example."""
    if recipe.given("train.batch_tokens"):
        return recipe
    return recipe.updated({"train.batch_tokens": max(recipe.train.batch_tokens, recipe.data.max_len)})


def validation_windows(recipe: Recipe, task: Task, steps: int, checkpoint: Checkpoint | None) -> int | None:
    """How many windows of text the run validates on, or None for its whole validation set."""
    if checkpoint and checkpoint.info["fingerprints"]["data"] == task.corpus.fingerprint:
        return checkpoint.info["val_windows"]  # a run keeps its validation set
    data = recipe.data
    by_default = data.val_size is None and data.val_tokens is None and not recipe.given("train.eval_every")
    if recipe.reading == TEXT and by_default:
        return validation.default_windows(steps * recipe.train.batch_tokens, data.max_len)
    return None


def fit_validation(recipe: Recipe, task: Task, steps: int, windows: int | None) -> Recipe:
    """Keeps default validation to a small share of the run. It also cuts the task's validation set to `windows`."""
    if windows:
        task.validation_set = Sample(task.validation_set, windows)
    if recipe.given("train.eval_every"):
        return recipe
    train = recipe.train
    interval = validation.default_interval(train.eval_every, steps, train.batch_tokens, task.validation_set)
    return recipe.updated({"train.eval_every": interval})


def fit_device(recipe: Recipe, ranks: Ranks, hardware: Hardware, checkpoint: Checkpoint | None) -> Recipe:
    """Chooses the precision and the threads. On a checkpoint's hardware, all of its choices hold."""
    if checkpoint:
        recipe = with_stored(recipe, changes.earlier_choices(recipe, checkpoint, hardware), str(checkpoint.folder))
    precision: str = recipe.train.precision
    if precision == "auto":  # on mixed cards, the oldest decides
        precision = min(ranks.gather(native_precision(ranks.device)), key=("fp32", "fp16", "bf16").index)
    threads = min(ranks.gather(count_threads(recipe.train.threads)))
    return recipe.updated({"train.precision": precision, "train.threads": threads})


def fit_memory(recipe: Recipe, task: Task, ranks: Ranks) -> Recipe:
    """Chooses the micro-batch size and gradient checkpointing."""
    # On mixed cards, all ranks plan for the smallest and the oldest, so that they choose alike.
    room = min(ranks.gather(memory.capacity(recipe, ranks.device)))
    devices = ranks.gather(memory.Device.of(ranks.device, recipe.train.precision))
    estimate = _estimate(recipe, task, ranks, min(devices, key=lambda device: device.fast_gqa), room)
    tokens, checkpointing = estimate.choose(room, task.corpus.longest)
    peak = estimate.peak(max(tokens, task.corpus.longest), checkpointing)
    if peak > room:
        console.warn(estimate.verdict(peak, room))
    return recipe.updated({"train.micro_batch_tokens": tokens, "train.gradient_checkpointing": checkpointing})


def _estimate(recipe: Recipe, task: Task, ranks: Ranks, device: memory.Device, room: float) -> memory.Estimate:
    """Refuses a job that no setting can make fit."""
    require_support(ranks, quantized=loading.is_quantized(task.config))
    estimate = memory.Estimate(task, recipe, Launch.of(ranks), device, task.corpus)
    estimate.require_room(room, task.corpus.longest)
    return estimate


def rehearse(kind: type[Task], tokenised: Prepared, ranks: Ranks) -> None:
    """Makes every check that needs no teacher, before the teacher spends hours on the tokens.

    A rank that finds the cache finished does not come here, so nothing here waits for another rank.
    """
    task = open_task(kind, tokenised, ranks.device)
    recipe = fit_batch(task.recipe)
    if recipe.train.precision == "auto":
        recipe = recipe.updated({"train.precision": native_precision(ranks.device)})
    device = memory.Device.of(ranks.device, recipe.train.precision)
    _estimate(recipe, task, ranks, device, memory.capacity(recipe, ranks.device))
    task.recipe = recipe.updated({"train.precision": "bf16"})  # frozen weights then take half the memory
    with console.silenced():  # the run itself will say the same
        task.build()
        task.set_up()
    if recipe.train.gradient_checkpointing is True:
        task.recompute_activations()
    del task
    release_memory()
