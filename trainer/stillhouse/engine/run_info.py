"""A checkpoint's run.json."""

from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, cast

from pydantic import Field
from typing_extensions import TypedDict

from stillhouse.engine.schedule import Schedule
from stillhouse.files import storage, stored_json
from stillhouse.files.stored_json import Total
from stillhouse.migrations import records
from stillhouse.recipe.section import Count, Location

VERSION = 2
ALWAYS_THERE = (
    "version",
    "step",
    "recipe",
    "schedule",
    "fingerprints",
    "hardware",
    "shares",
    "directory",
    "wandb_id",
    "val_loss",
)
WandbId = Annotated[str, Field(pattern=r"^[^/\\:\x00]{1,128}$")]  # it becomes part of a file's name
Hardware = TypedDict("Hardware", {"device": str, "ranks": Count, "back end": str})


class Fingerprints(TypedDict):
    data: str
    model: str | None  # the pretrained weights
    code: NotRequired[str | None]  # the model's own


class RunInfo(TypedDict, total=False):
    """What run.json holds."""

    version: Literal[1, 2]
    step: Total
    recipe: dict[str, Any]
    written: list[str]  # the keys that the user gave, in any launch of the run
    schedule: dict[str, Any]
    fingerprints: Fingerprints
    hardware: Hardware
    shares: list[float]  # the tokens that each part of the mix gives to an epoch
    directory: Location  # where the run was launched
    wandb_id: WandbId
    val_loss: float | None
    parts: list[str]  # only in format 1: the names of the states, in the order of their files
    val_set: str | None  # the fingerprint of the validation set
    val_windows: Count | None  # the size of its sample, for text
    higher_is_better: list[str]  # of the validation's metrics
    val_metric: str  # the name of the run's main metric
    val_cost: float | None  # its value, negated if higher is better
    export_step: Total  # in a run's last checkpoint: the step that its model is exported from


class _Source(TypedDict):
    path: str
    revision: str | None


class _Data(TypedDict):
    sources: list[_Source]
    validation: NotRequired[list[_Source]]


class _Model(TypedDict):
    bpe_size: Count | None


class _Train(TypedDict):
    steps: Count | None
    epochs: float | None


class _Optim(TypedDict):
    name: str
    decay_steps: Total | None


class _Checkpointing(TypedDict):
    resume_from: Location | None


class _Recipe(TypedDict):
    """What is read of it without the task's schema, which may be in code that must not run."""

    task: str
    model: _Model
    teacher: dict[str, Any]
    data: _Data
    train: _Train
    optim: _Optim
    checkpoint: _Checkpointing


def read_run_info(folder: Path) -> RunInfo:
    path = folder / "run.json"
    info = storage.read_json(path, RunInfo, VERSION)
    if missing := [key for key in ALWAYS_THERE if key not in info]:
        raise stored_json.altered(path, f"it has no {missing[0]}")
    stored_json.require(info["recipe"], _Recipe, path)
    stored_json.require(info["schedule"], Schedule, path)
    if not info["step"] <= info["schedule"]["steps"] > 0:
        raise stored_json.altered(path, "its step is not in its schedule")
    return cast(RunInfo, records.run_info(info))
