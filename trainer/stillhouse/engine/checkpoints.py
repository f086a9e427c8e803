"""Checkpoint folders: written atomically, verified before use, pruned afterwards."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from stillhouse import console
from stillhouse.engine import generators
from stillhouse.engine.backends.plain import Backend
from stillhouse.engine.run_info import VERSION, RunInfo, read_run_info
from stillhouse.engine.schedule import Schedule
from stillhouse.engine.tensors import open_tensors, save_tensors
from stillhouse.errors import Failure, UserError, first_line
from stillhouse.files import disks, ownership, storage
from stillhouse.migrations import records
from stillhouse.recipe.schema import Checkpointing

SMALL_INPUTS = "kept"  # the folder in a checkpoint for the run's small inputs


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class NamedStates:
    """The one object that we register with the accelerator, which would otherwise save each part by its position."""

    parts: dict[str, Stateful]

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A part that is newer than the checkpoint starts afresh."""
        for name in self.parts.keys() & state.keys():
            self.parts[name].load_state_dict(state[name])


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


@dataclass
class Checkpoint:
    folder: Path

    @cached_property
    def info(self) -> RunInfo:
        return read_run_info(self.folder)

    @property
    def step(self) -> int:
        return self.info["step"]

    @property
    def schedule(self) -> Schedule:
        return Schedule(*(self.info["schedule"][field.name] for field in fields(Schedule)))

    @property
    def export_step(self) -> int:
        """Its own, unless its run ended here and chose an earlier one."""
        return self.info["export_step"]

    @property
    def metric(self) -> str:
        """The name of what `cost` measures."""
        return self.info["val_metric"]

    @property
    def cost(self) -> float:
        """Lower is better. It is infinite for a step that was not validated."""
        cost = self.info["val_cost"]
        return cost if cost is not None and math.isfinite(cost) else math.inf

    def validated_like(self, other: "Checkpoint") -> bool:
        """Whether the two costs measure the same thing. Without a `val_set`, all of the data must be the same."""
        if self.metric != other.metric:
            return False
        if self.info["val_set"] and other.info["val_set"]:
            return self.info["val_set"] == other.info["val_set"]
        return self.info["fingerprints"]["data"] == other.info["fingerprints"]["data"]

    @property
    def run(self) -> Path:
        return Path(os.path.abspath(self.folder)).parents[1].resolve()  # checkpoints/ may be a link to another disk

    @property
    def home(self) -> Path:
        """Where results from it go: its run's folder, or the one that it lies in."""
        parent = self.folder.parent
        return parent.parent if parent.name == "checkpoints" else parent

    def to_export(self) -> "Checkpoint":
        """The checkpoint of `export_step`, if that is still sound."""
        if self.export_step == self.step:
            return self
        chosen = self.folder.with_name(folder_name(self.export_step))
        if problem := storage.damage(chosen, thorough=True):
            console.warn(f"using the last step, since the better one in {chosen} cannot be read: {problem}")
            return self
        return Checkpoint(chosen)

    def load_weights(self, module: nn.Module) -> None:
        with open_tensors(self.folder) as saved:
            saved.load_weights(module)

    def load_optimizer(self, backend: Backend) -> None:
        with open_tensors(self.folder) as saved:
            saved.load_optimizer(backend)

    def restore(self, parts: dict[str, Stateful]) -> None:
        try:
            NamedStates(parts).load_state_dict(self._states())
        except Exception as error:  # whatever the reason, going on without it would be a different run
            raise Failure(f"{self.folder}: cannot restore the run's state: {first_line(error)}") from None

    def _states(self) -> dict[str, Any]:
        def load(number: int) -> Any:
            return torch.load(self.folder / f"custom_checkpoint_{number}.pkl", map_location="cpu", weights_only=True)

        return records.checkpoint_states(dict(self.info), load)

    def restore_generators(self, rank: int, device: torch.device) -> None:
        try:
            generators.restore(self.folder, rank, device)
        except Exception as error:
            raise Failure(
                f"{self.folder}: cannot restore rank {rank}'s random generators: {first_line(error)}"
            ) from None


def open_checkpoint(folder: Path) -> Checkpoint:
    """A checkpoint, verified. A run's folder stands for its newest sound one."""
    if not folder.is_dir():
        raise UserError(f"{folder}: no such run or checkpoint")
    if any((folder / name).exists() for name in ("checkpoints", "recipe.yaml", ".locks")):
        if not (newest := Checkpoints(folder).newest_sound(set_aside=False)):
            raise UserError(f"{folder} has no checkpoint yet")
        return newest
    if problem := storage.damage(folder, thorough=True):
        if (folder / "config.json").is_file():
            raise UserError(f"{folder} is an exported model; name its run's folder, or a checkpoint")
        raise UserError(f"{folder} is not a sound checkpoint: {problem}")
    return Checkpoint(folder)


class Checkpoints:
    """A run's checkpoints/ folder."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"
        self._held: set[Path] = set()  # those that pruning has found it may not delete

    def path(self, step: int) -> Path:
        return self.folder / folder_name(step)

    def all(self) -> list[Checkpoint]:
        """Oldest first, not verified."""
        return [Checkpoint(path) for path in sorted(self.folder.glob("step-*")) if re.fullmatch(r"step-\d+", path.name)]

    def best(self, up_to: float = math.inf) -> Checkpoint | None:
        """The one with the best main metric on the validation set that was used last, up to that step."""
        validated = []
        for checkpoint in self.all():
            with suppress(OSError, UserError):
                if checkpoint.cost < math.inf and checkpoint.step <= up_to:
                    validated.append(checkpoint)
        comparable = [checkpoint for checkpoint in validated if checkpoint.validated_like(validated[-1])]
        return min(comparable, key=lambda checkpoint: checkpoint.cost, default=None)

    def newest_sound(self, set_aside: bool) -> Checkpoint | None:
        """None for a run that has never saved. If it has, and nothing sound is left, the user decides what happens."""
        problems = {}
        for checkpoint in reversed(self.all()):
            if problem := storage.damage(checkpoint.folder, thorough=True):
                problems[checkpoint.folder] = problem
                continue
            for folder, problem in problems.items():
                moved = f"; moved it to {self.set_aside(folder, 'damaged')}" if set_aside else ""
                console.warn(f"passing over {folder}: {problem}{moved}")
            return checkpoint
        if problems:
            listing = "".join(f"\n  {folder}: {problem}" for folder, problem in problems.items())
            raise UserError(
                f"no sound checkpoint is left:{listing}\nRestore one, or delete {self.folder} to start over."
            )
        return None

    def set_aside(self, folder: Path, why: str) -> Path:
        return storage.set_aside(folder, self.folder / f"{why}-{folder.name}")

    def clear_temporary(self) -> None:
        for leftover in self.folder.glob(".step-*.tmp"):
            with _tidying(leftover):
                storage.remove_private(leftover)

    def save(self, backend: Backend, info: RunInfo, small_inputs: dict[str, bytes], again: bool = False) -> None:
        """On every rank. `kept` has the files of the run's small inputs, on rank 0.

        With `again`, it replaces the checkpoint of this step that the run has resumed from.
        """
        ranks, final = backend.ranks, self.path(info["step"])
        draft, doing = storage.temporary(final), f"saving {final} (earlier checkpoints are intact; is the disk full?)"
        try:
            with ranks.together(doing):
                backend.accelerator.save_state(str(draft))
                save_tensors(backend, draft)
                for file in draft.glob(f"*_{ranks.rank}.*"):  # only the machine that wrote a file can flush it
                    disks.sync(file)
            with ranks.together(doing):
                if ranks.main:
                    for name, content in small_inputs.items():
                        (draft / SMALL_INPUTS / name).parent.mkdir(parents=True, exist_ok=True)
                        (draft / SMALL_INPUTS / name).write_bytes(content)
                    storage.write_json(draft / "run.json", {"version": VERSION, **info})
                    storage.seal(draft)
                    if not (storage.is_free(final) or (again and ownership.discard(final))):
                        self.set_aside(final, "foreign")
                    storage.commit(draft, final)
        except Failure:
            with ranks.together(doing):
                if ranks.main:
                    storage.remove_private(draft)
            raise

    def prune(self, settings: Checkpointing, branch_step: int | None) -> None:
        """Keeps the newest, the best, the one that the recipe names, and those that a longer run would go on with."""
        best = [found.folder for found in (self.best(), self.best(branch_step or math.inf)) if found]
        spared = [*best, settings.resume_from, branch_step and self.path(branch_step)]
        keep = {Path(folder).resolve() for folder in spared if folder}
        for checkpoint in self.all()[: -settings.keep]:
            if checkpoint.folder.resolve() not in keep and checkpoint.folder not in self._held:
                with _tidying(checkpoint.folder):
                    if not ownership.discard(checkpoint.folder):
                        self._held.add(checkpoint.folder)
                        console.say(f"Keeping {checkpoint.folder}, since not all in it is as Stillhouse wrote it")


@contextmanager
def _tidying(folder: Path) -> Iterator[None]:
    """Failing to delete what is not needed is no reason to end a run."""
    try:
        yield
    except OSError as error:
        console.warn(f"could not delete {folder}: {error}")
