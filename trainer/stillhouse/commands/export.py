"""`export`: a model from a checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from stillhouse import console
from stillhouse.commands import comfyui, gguf
from stillhouse.engine.checkpoints import Checkpoint, Checkpoints
from stillhouse.engine.precision import DTYPES
from stillhouse.errors import UserError
from stillhouse.files import ownership, storage
from stillhouse.recipe.schema import Recipe
from stillhouse.tasks import lookup
from stillhouse.tasks.base import Task
from stillhouse.tasks.distill_hidden import comfyui_test
from stillhouse.tasks.inputs import Inputs
from stillhouse.training import results, saved_inputs
from stillhouse.training.stored_recipe import recipe_of
from stillhouse.training.summary import read_summary

WAY_OUT = "move it, or name an empty folder with --to"


def export(
    run: Path,
    name: str | None,
    folder: Path | None,
    overrides: Sequence[str],
    dtype: str = "fp32",
    trusted: bool = False,
) -> None:
    checkpoint = results.named_checkpoint(run, name)
    if folder:
        storage.require_empty(folder, "--to")
    suffix = _suffix(checkpoint, run, name) + ("" if dtype == "fp32" else f"-{dtype}")
    folder = folder or checkpoint.home / f"model{suffix}"
    ownership.Export(folder).require_room(WAY_OUT)
    export_checkpoint(checkpoint, folder, trusted, overrides, dtype)
    if folder == run / "model" and (path := run / "summary.json").is_file() and not ownership.is_theirs(path):
        summary = read_summary(path)
        if summary["finished"] and summary["exported_step"] != checkpoint.step:
            ownership.rewrite_json(path, results.with_export(summary, checkpoint))
    console.say(str(folder))


def export_to_comfyui(
    run: Path, name: str | None, folder: Path, overrides: Sequence[str], dtype: str, trusted: bool
) -> None:
    checkpoint = results.named_checkpoint(run, name)
    path = comfyui.require_room(folder, checkpoint.home.resolve().name + _suffix(checkpoint, run, name))
    with results.exporting(*_as_trained(checkpoint, trusted, overrides), checkpoint) as task:
        student = task.for_comfyui(DTYPES[dtype])
    comfyui.install(folder, path, student)
    validations = results.validations_of(checkpoint)
    comfyui_test.report(validations.at(checkpoint.step), validations.start)
    comfyui.say_what_to_click(path, student)
    console.say(str(path))


def export_to_gguf(run: Path, name: str | None, kind: str, overrides: Sequence[str], trusted: bool) -> None:
    checkpoint = results.named_checkpoint(run, name)
    path = checkpoint.home / f"model{_suffix(checkpoint, run, name)}-{kind}.gguf"
    task_class, recipe, inputs = _as_trained(checkpoint, trusted, overrides)
    unbuilt = gguf.require_possible(task_class(recipe, inputs, torch.device("cpu")), path, kind)
    with storage.drafting(path.with_suffix(".export"), folder=True) as folder:
        with results.exporting(task_class, recipe, inputs, checkpoint) as task:
            task.export(folder)
        del task  # its weights are read again from the folder, one at a time
        written = gguf.convert(folder, path, kind, chats=bool(unbuilt.generator.template))
    gguf.say_how_to_run(path, written, gguf.write_modelfile(path, written))
    console.say(str(path))


def _suffix(checkpoint: Checkpoint, run: Path, name: str | None) -> str:
    return "" if not name and _is_the_runs_own(checkpoint, run) else f"-step-{checkpoint.step:08d}"


def _is_the_runs_own(checkpoint: Checkpoint, run: Path) -> bool:
    """Whether model/ is the place for it. It is not if a damaged checkpoint was passed over."""
    newest = Checkpoints(run).all()[-1:]
    with suppress(OSError, UserError):
        return any(checkpoint.step == found.export_step for found in newest)
    return False


def export_checkpoint(
    checkpoint: Checkpoint, folder: Path, trusted: bool, overrides: Sequence[str] = (), dtype: str = "fp32"
) -> None:
    val = results.validations_of(checkpoint).at(checkpoint.step)
    results.write_export(*_as_trained(checkpoint, trusted, overrides), checkpoint, folder, val, WAY_OUT, DTYPES[dtype])


def _as_trained(checkpoint: Checkpoint, trusted: bool, overrides: Sequence[str]) -> tuple[type[Task], Recipe, Inputs]:
    recipe = recipe_of(checkpoint, overrides, trusted, loads=["model"])
    inputs = saved_inputs.read(checkpoint, recipe, overrides) or saved_inputs.gather_again(checkpoint, recipe)
    return lookup.task_class(recipe.task), recipe, inputs
