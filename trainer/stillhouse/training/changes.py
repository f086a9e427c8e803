"""Which changes to a recipe, its inputs or the hardware a resume may go through with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from pydantic_core import to_jsonable_python

from stillhouse.engine.checkpoints import SMALL_INPUTS, Checkpoint, Checkpoints
from stillhouse.engine.launch_config import Launch
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.run_info import Fingerprints, Hardware
from stillhouse.engine.schedule import Schedule
from stillhouse.errors import UserError
from stillhouse.migrations import records
from stillhouse.recipe.roles import Affects, fields, role_of, without_positions
from stillhouse.recipe.schema import Recipe, flatten
from stillhouse.tasks.inputs import Inputs

FINGERPRINTED = {
    "data": "the content of the sources, the tokenizer, the chat template or the teacher",
    "model": "the pretrained weights or their config",
    "code": "the model's own",
}


@dataclass
class RunInputs:
    """What the run is made from now. The small inputs are compared with a checkpoint's copies of them."""

    fingerprints: Fingerprints
    small: Inputs
    is_trusted: bool  # whether a tokenizer's own code may run
    _changed: dict[Path, list[str]] = field(default_factory=dict)

    def changed_since(self, checkpoint: Checkpoint) -> list[str]:
        if checkpoint.folder not in self._changed:
            self._changed[checkpoint.folder] = self._compare(checkpoint)
        return self._changed[checkpoint.folder]

    def _compare(self, checkpoint: Checkpoint) -> list[str]:
        old = checkpoint.info["fingerprints"]
        changed = _changed({name: old.get(name, value) for name, value in self.fingerprints.items()}, self.fingerprints)
        found = [f"the fingerprint of the {line} ({FINGERPRINTED[name]})" for name, line in changed.items()]
        saved = checkpoint.folder / SMALL_INPUTS
        if saved.is_dir() and not self._has_the_bytes_of(saved):
            then, now = Inputs.read(saved, self.is_trusted).compared(), self.small.as_saved(self.is_trusted)
            found += [f"{name}: not the same as in {saved}" for name in _changed(then, now)]
        return found

    def _has_the_bytes_of(self, saved: Path) -> bool:
        files = {file.relative_to(saved).as_posix(): file.read_bytes() for file in saved.rglob("*") if file.is_file()}
        return files == self.small.contents()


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
    defaults = {name: declared.default for name, declared in fields(type(recipe))}
    old, new = flatten(checkpoint.info["recipe"]), recipe.flat()
    for key in new.keys() - old.keys():
        name = without_positions(key)
        if name in defaults and new[key] == to_jsonable_python(defaults[name], fallback=str):
            old[key] = new[key]
    return {key: line for key, line in _changed(old, new).items() if role_of(recipe, key).affects == affects}


def _stated_conflicts(recipe: Recipe, checkpoint: Checkpoint) -> list[str]:
    """The conflicts that show in what the user wrote, before the data has been read."""
    found = _recipe_changes(recipe, checkpoint, Affects.TRAJECTORY)
    for key, line in _recipe_changes(recipe, checkpoint, Affects.INPUT).items():
        role = role_of(recipe, key)
        if recipe.data_kind in role.shapes and not role.is_path:  # it is sure to change the teacher's cache
            found[key] = line
    new = recipe.flat()
    return [line for key, line in found.items() if recipe.given(key) and new.get(key) not in ([], "auto")]


def refuse_early(recipe: Recipe, candidates: list[Checkpoint]) -> None:
    """Call it before a teacher spends hours on a cache, for a recipe that would then be refused."""
    found = [_stated_conflicts(recipe, checkpoint) for checkpoint in candidates]
    if found and all(found) and not recipe.checkpoint.allow_changes:
        raise refuse(found[-1], candidates[-1])


def conflicts(recipe: Recipe, inputs: RunInputs, schedule: Schedule, checkpoint: Checkpoint) -> list[str]:
    """The changes that would alter the run's trajectory."""
    found = list(_recipe_changes(recipe, checkpoint, Affects.TRAJECTORY).values())
    if changed := inputs.changed_since(checkpoint):
        found += [*_recipe_changes(recipe, checkpoint, Affects.INPUT).values(), *changed]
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


def only_lengthens(recipe: Recipe, inputs: RunInputs, schedule: Schedule, checkpoint: Checkpoint) -> bool:
    """Whether the recipe is the checkpoint's but for more steps."""
    same_inputs = not inputs.changed_since(checkpoint)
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
    return [
        *_changed(checkpoint.info["hardware"], now).values(),
        *settings,
        *records.rounding_notes(dict(checkpoint.info)),
    ]
