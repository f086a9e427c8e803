"""Which changes to a recipe, its inputs or the hardware a resume may go through with."""

from collections.abc import Mapping

import torch
from pydantic_core import to_jsonable_python

from stillhouse.engine.checkpoints import Checkpoint, Checkpoints, Fingerprints, Hardware
from stillhouse.engine.launch_config import Launch
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.schedule import Schedule
from stillhouse.errors import UserError
from stillhouse.recipe.roles import Affects, fields, role_of, without_positions
from stillhouse.recipe.schema import Recipe, flatten

FINGERPRINTED = {
    "data": "the content of the sources, the tokenizer, the chat template or the teacher",
    "model": "the pretrained weights or their config",
}


def hardware(ranks: Ranks) -> Hardware:
    cuda = ranks.device.type == "cuda"
    device = torch.cuda.get_device_name(ranks.device) if cuda else f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    devices = ", ".join(sorted(set(ranks.gather(device))))
    return {"device": devices, "ranks": ranks.size, "back end": Launch.of(ranks).back_end}


def earlier_choices(recipe: Recipe, checkpoint: Checkpoint, hardware_now: Hardware) -> dict[str, object]:
    """What the checkpoint's run chose for the keys that are `auto`, if the hardware is the same."""
    if hardware_now != checkpoint.info["hardware"]:
        return {}
    old = flatten(checkpoint.info["recipe"])
    automatic = [key for key, value in recipe.flat().items() if value == "auto" and key in old]
    return {key: old[key] for key in automatic if role_of(recipe, key).affects == Affects.ROUNDING}


def _changed(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, str]:
    return {key: f"{key}: {old.get(key)} -> {new.get(key)}" for key in {**old, **new} if old.get(key) != new.get(key)}


def _recipe_changes(recipe: Recipe, checkpoint: Checkpoint, affects: Affects) -> dict[str, str]:
    """A line for each changed key of that kind."""
    # A key that is newer than the checkpoint counts as having had its default.
    defaults = {name: field.default for name, field in fields(type(recipe))}
    old, new = flatten(checkpoint.info["recipe"]), recipe.flat()
    for key in new.keys() - old.keys():
        name = without_positions(key)
        if name in defaults and new[key] == to_jsonable_python(defaults[name], fallback=str):
            old[key] = new[key]
    return {key: line for key, line in _changed(old, new).items() if role_of(recipe, key).affects == affects}


def stated_conflicts(recipe: Recipe, checkpoint: Checkpoint) -> list[str]:
    """The conflicts that show in what the user wrote, before the data has been read."""
    found = _recipe_changes(recipe, checkpoint, Affects.TRAJECTORY)
    for key, line in _recipe_changes(recipe, checkpoint, Affects.INPUT).items():
        role = role_of(recipe, key)
        if recipe.reading in role.shapes and not role.is_path:  # it is sure to change the teacher's cache
            found[key] = line
    new = recipe.flat()
    return [line for key, line in found.items() if recipe.given(key) and new.get(key) not in ([], "auto")]


def conflicts(recipe: Recipe, fingerprints: Fingerprints, schedule: Schedule, checkpoint: Checkpoint) -> list[str]:
    """The changes that would alter the run's trajectory."""
    found = list(_recipe_changes(recipe, checkpoint, Affects.TRAJECTORY).values())
    if inputs := _changed(checkpoint.info["fingerprints"], fingerprints):
        found += _recipe_changes(recipe, checkpoint, Affects.INPUT).values()
        found += [f"the fingerprint of the {line} ({FINGERPRINTED[name]})" for name, line in inputs.items()]
    lengths = _recipe_changes(recipe, checkpoint, Affects.LENGTH).values()
    shared = shared_steps(recipe, schedule, checkpoint)
    if lengths and checkpoint.step > shared:
        siblings = Checkpoints(checkpoint.folder.parent.parent)
        earlier = [other.folder for other in siblings.all() if other.folder <= siblings.path(shared)]
        way_out = f"set checkpoint.resume_from={earlier[-1]}" if earlier else "no checkpoint of those is left"
        if found:  # an earlier checkpoint would be refused as well
            return [*found, *lengths]
        if schedule.kind == "cosine":
            way_out += ", as a cosine schedule decays from its warm-up on"
        found += [*lengths, f"(the two schedules agree only up to step {shared}; {way_out})"]
    return found


def shared_steps(recipe: Recipe, schedule: Schedule, checkpoint: Checkpoint) -> int:
    """How many steps the checkpoint's schedule and this one take alike."""
    old = checkpoint.schedule.shared_steps(bool(checkpoint.info["recipe"]["train"]["epochs"]))
    return min(old, schedule.shared_steps(bool(recipe.train.epochs)))


def only_lengthens(recipe: Recipe, fingerprints: Fingerprints, schedule: Schedule, checkpoint: Checkpoint) -> bool:
    """Whether the recipe is the checkpoint's but for more steps."""
    same_inputs = fingerprints == checkpoint.info["fingerprints"]
    same_recipe = not _recipe_changes(recipe, checkpoint, Affects.TRAJECTORY)
    return schedule.steps > checkpoint.schedule.steps and same_inputs and same_recipe


def refuse(found: list[str], checkpoint: Checkpoint) -> UserError:
    listing = "".join(f"\n  {line}" for line in found)
    return UserError(
        f"resuming from {checkpoint.folder} would change the run:{listing}\n"
        "Undo that, or set `out` to a new folder to start afresh, "
        "or set checkpoint.allow_changes=true to go on regardless."
    )


def rounding_changes(recipe: Recipe, now: Hardware, checkpoint: Checkpoint) -> list[str]:
    settings = _recipe_changes(recipe, checkpoint, Affects.ROUNDING).values()
    release = ["it was saved by release 0.1.0, which rounds the gradient's norm otherwise"]
    is_older = checkpoint.info["version"] == 1
    return [*_changed(checkpoint.info["hardware"], now).values(), *settings, *(release if is_older else [])]
