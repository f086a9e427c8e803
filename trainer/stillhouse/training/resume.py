"""Bringing the loop to a checkpoint's state."""

from stillhouse import console
from stillhouse.engine import generators
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.schedule import Schedule
from stillhouse.training import changes
from stillhouse.training.loop import Loop


def restore(loop: Loop, checkpoint: Checkpoint) -> None:
    """All but the weights, which are loaded before the back end takes them."""
    recipe, ranks, old, parts = loop.recorded_recipe(), loop.ranks, checkpoint.info, dict(loop.parts)
    if old["recipe"]["optim"]["name"] == recipe.optim.name:
        checkpoint.load_optimizer(loop.backend)
    else:
        console.warn("the optimizer has changed, so its state starts afresh")
    if loop.plan.start.has_other_data:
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
