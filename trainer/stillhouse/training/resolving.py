"""From the recipe as it is written to the one that a run has."""

from stillhouse import console
from stillhouse.engine import launch_config
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.optimizers import require_optimizer
from stillhouse.engine.precision import native_precision
from stillhouse.engine.process import count_threads
from stillhouse.engine.ranks import Ranks
from stillhouse.recipe.inheriting import inherit
from stillhouse.recipe.loading import with_stored
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.order import pinned
from stillhouse.tasks import student
from stillhouse.training import changes


def resolve(written: Recipe, earlier: Checkpoint | None, ranks: Ranks) -> Recipe:
    """Each key has its written value, else the one that the run began with, else today's default on this machine.

    Only the defaults that depend on the data are left, such as `data.max_len`. The stages and the task fill those in.
    """
    recipe = _as_begun(written, earlier) if earlier else written
    with console.silenced():  # the user has been told of the written recipe
        require_support(recipe)
    values: dict[str, object] = {"train.precision": launch_config.launch_precision(recipe) or "auto"}
    if recipe.checkpoint.every is None:
        values["checkpoint.every"] = recipe.train.eval_every
    return pinned(for_this_machine(recipe.updated(values), earlier, ranks), ranks)


def require_support(recipe: Recipe) -> None:
    """Refuses what this installation and launch cannot do."""
    student.require_model(recipe)
    require_optimizer(recipe.optim)
    launch_config.check_deepspeed(recipe)
    launch_config.launch_precision(recipe)


def _as_begun(written: Recipe, earlier: Checkpoint) -> Recipe:
    """Tells the user of the keys that they have stopped writing, since those still hold."""
    recipe = inherit(written, earlier.info["recipe"], str(earlier.folder))
    now, without = recipe.flat(), written.flat()
    dropped = [key for key in earlier.info["written"] if not written.given(key) and now.get(key) != without.get(key)]
    if dropped:
        console.say(f"The run keeps what it began with: {' '.join(f'{key}={now.get(key)}' for key in dropped)}")
    return recipe


def for_this_machine(recipe: Recipe, earlier: Checkpoint | None, ranks: Ranks) -> Recipe:
    """Chooses the precision and the threads. On a checkpoint's hardware, all that it chose for `auto` holds."""
    if earlier:
        recipe = with_stored(
            recipe, changes.earlier_choices(recipe, earlier, changes.hardware(ranks)), str(earlier.folder)
        )
    precision: str = recipe.train.precision
    if precision == "auto":  # on mixed cards, the oldest decides
        precision = min(ranks.gather(native_precision(ranks.device)), key=("fp32", "fp16", "bf16").index)
    threads = min(ranks.gather(count_threads(recipe.train.threads)))
    return recipe.updated({"train.precision": precision, "train.threads": threads})
