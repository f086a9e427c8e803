"""Which changes to a recipe, its inputs or the hardware a resume may go through with."""

from typing import Any

import torch

from stillhouse.engine.checkpoints import Checkpoint, Checkpoints
from stillhouse.engine.launch_config import Launch
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.schedule import Schedule
from stillhouse.errors import UserError
from stillhouse.recipe import Recipe, flatten

# These never touch the weights, or they name inputs whose fingerprints are compared instead.
FREE = (
    "out", "cache_dir", "log", "checkpoint", "guard.max_skips", "train.eval_every", "train.stop_at", "train.max_memory",
    "data.probes", "data.chat_template",
    "model.name", "model.subfolder", "model.revision", "model.tokenizer", "model.vocab_map", "model.trust_remote_code",
    "teacher", "data.sources.path",
)  # fmt: skip
# These keep each step's examples and change only the rounding. On the same hardware, `auto` stays as it was.
ROUNDING = (
    "train.precision", "train.micro_batch_tokens", "train.gradient_checkpointing", "train.threads", "train.packing",
    "train.deterministic", "adapter.cache_features",
)  # fmt: skip
# These may change as long as the steps already taken would have had the same learning rates.
LENGTH = ("train.steps", "train.epochs", "optim.decay_steps")
# Of the free keys: those that may be behind a changed fingerprint, and those that always are for a teacher's cache.
NAME_INPUTS = ("teacher", "model.name", "data.probes", "data.chat_template", "data.sources.path")
CACHED = (
    "data.probes",
    "teacher.layers",
    "teacher.precision",
    "teacher.storage",
    "teacher.quantize",
    "teacher.padding",
)


def hardware(ranks: Ranks) -> dict[str, Any]:
    cuda = ranks.device.type == "cuda"
    device = torch.cuda.get_device_name(ranks.device) if cuda else f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    devices = ", ".join(sorted(set(ranks.gather(device))))
    return {"device": devices, "ranks": ranks.size, "back end": Launch.of(ranks).back_end}


def reuse_choices(recipe: Recipe, checkpoint: Checkpoint, now: dict[str, Any]) -> None:
    old, new = flatten(checkpoint.info["recipe"]), recipe.flat()
    for key in ROUNDING:
        if new[key] == "auto" and now == checkpoint.info["hardware"]:
            recipe.set(key, old[key])


def _changed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    return {key: f"{key}: {old.get(key)} -> {new.get(key)}" for key in old | new if old.get(key) != new.get(key)}


def _is_among(key: str, names: tuple[str, ...]) -> bool:
    plain = ".".join(part for part in key.split(".") if not part.isdigit())
    return any(f"{plain}.".startswith(f"{name}.") for name in names)


def _recipe_changes(recipe: Recipe, checkpoint: Checkpoint) -> dict[str, str]:
    # Through the schema, so that a key added since the checkpoint was written counts as its default.
    return _changed(Recipe.model_validate(checkpoint.info["recipe"]).flat(), recipe.flat())


def stated_conflicts(recipe: Recipe, checkpoint: Checkpoint) -> list[str]:
    """Those that show in what the user wrote, before the data has been read."""
    new = recipe.flat()
    return [
        line
        for key, line in _recipe_changes(recipe, checkpoint).items()
        if recipe.given(key) and new.get(key) not in ([], "auto")
        if not _is_among(key, FREE + ROUNDING + LENGTH) or _is_among(key, CACHED)
    ]


def conflicts(recipe: Recipe, fingerprints: dict[str, str], schedule: Schedule, checkpoint: Checkpoint) -> list[str]:
    """The changes that would alter the run's trajectory."""
    changes = _recipe_changes(recipe, checkpoint)
    found = [line for key, line in changes.items() if not _is_among(key, FREE + ROUNDING + LENGTH)]
    if inputs := _changed(checkpoint.info["fingerprints"], fingerprints):
        found += [line for key, line in changes.items() if _is_among(key, NAME_INPUTS)]
        found += [f"the fingerprint of the {line}" for line in inputs.values()]
    lengths = [line for key, line in changes.items() if key in LENGTH]
    shared = shared_steps(recipe, schedule, checkpoint)
    if lengths and checkpoint.step > shared:
        siblings = Checkpoints(checkpoint.folder.parent.parent)
        earlier = [other.folder for other in siblings.all() if other.folder <= siblings.path(shared)]
        way_out = f"set checkpoint.resume_from={earlier[-1]}" if earlier else "no checkpoint of those is left"
        found += [*lengths, f"(the two schedules agree only up to step {shared}; {way_out})"]
    return found


def shared_steps(recipe: Recipe, schedule: Schedule, checkpoint: Checkpoint) -> int:
    """How many steps the checkpoint's schedule and this one take alike."""
    old = checkpoint.schedule.shared_steps(bool(checkpoint.info["recipe"]["train"]["epochs"]))
    return min(old, schedule.shared_steps(bool(recipe.train.epochs)))


def only_lengthens(recipe: Recipe, fingerprints: dict[str, str], schedule: Schedule, checkpoint: Checkpoint) -> bool:
    """Whether the recipe is the checkpoint's but for more steps."""
    lasting = [key for key in _recipe_changes(recipe, checkpoint) if not _is_among(key, FREE + ROUNDING + LENGTH)]
    same_inputs = fingerprints == checkpoint.info["fingerprints"]
    return schedule.steps > checkpoint.schedule.steps and same_inputs and not lasting


def refuse(found: list[str], checkpoint: Checkpoint) -> UserError:
    listing = "".join(f"\n  {line}" for line in found)
    return UserError(
        f"resuming from {checkpoint.folder} would change the run:{listing}\n"
        "Undo that, or set `out` to a new folder to start afresh, "
        "or set checkpoint.allow_changes=true to go on regardless."
    )


def rounding_changes(recipe: Recipe, now: dict[str, Any], checkpoint: Checkpoint) -> list[str]:
    settings = [line for key, line in _recipe_changes(recipe, checkpoint).items() if key in ROUNDING]
    return [*_changed(checkpoint.info["hardware"], now).values(), *settings]
