"""What `train`, `eval` and `export` do alike with a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from accelerate.utils import set_seed

from stillhouse import ownership
from stillhouse.engine.checkpoints import KEPT, Checkpoint, Checkpoints, open_checkpoint
from stillhouse.errors import UserError
from stillhouse.models.casting import cast_export
from stillhouse.recipe.schema import Recipe
from stillhouse.tasks import student
from stillhouse.tasks.base import Metrics, Task
from stillhouse.tasks.inputs import Inputs
from stillhouse.training.kept import kept_inputs
from stillhouse.training.summary import Summary
from stillhouse.training.validation import Validations

TOKENIZER_KEYS = ("model.tokenizer", "model.special_tokens", "model.vocab_map", "data.chat_template")


def named_checkpoint(run: Path, name: str | None) -> Checkpoint:
    """`name` is a step, `best`, or a checkpoint's folder. By default: a finished run's model, or else its newest."""
    own = Checkpoints(run)
    if not name:
        found = open_checkpoint(run)
        return found if found.folder == run else found.to_export()
    if name == "best" and (best := own.best()):
        return open_checkpoint(best.folder)
    in_the_run = own.path(int(name)) if name.isdigit() else own.folder / name
    for folder in (in_the_run, Path(name).expanduser()):
        if folder.is_dir():
            return open_checkpoint(folder)
    raise UserError(f"{run} has no checkpoint {name}; it has {', '.join(c.folder.name for c in own.all()) or 'none'}")


def inputs_of(checkpoint: Checkpoint, recipe: Recipe, overrides: Sequence[str]) -> Inputs | None:
    """The inputs that the checkpoint has kept, unless the overrides name another tokenizer."""
    named = any(override.removeprefix("--").startswith(TOKENIZER_KEYS) for override in overrides)
    return None if named else kept_inputs(checkpoint, recipe)


def with_kept_files(inputs: Inputs, checkpoint: Checkpoint) -> Inputs:
    """The checkpoint's copies take the place of the user's own files, which may have changed during the run."""
    copies = {name: checkpoint.folder / KEPT / name for name in inputs.files}
    return replace(inputs, files=inputs.files | {name: file for name, file in copies.items() if file.exists()})


def validations_of(checkpoint: Checkpoint) -> Validations:
    validations = Validations()
    checkpoint.restore({"validations": validations})
    return validations


def load_module(task: Task, checkpoint: Checkpoint) -> None:
    """Builds the task's module, with the checkpoint's weights."""
    spec = task.recipe.model
    begun: Mapping[str, object] = checkpoint.info["fingerprints"]
    if any(begun.get(name, mark) != mark for name, mark in student.fingerprints(spec).items()):
        raise UserError(f"{spec.name} is not the model that this run started from; point model.name at the one that is")
    set_seed(task.recipe.seed)
    task.build()
    checkpoint.load_weights(task.module)
    checkpoint.restore({"task": task})


def write_export(
    kind: type[Task],
    recipe: Recipe,
    inputs: Inputs,
    checkpoint: Checkpoint,
    folder: Path,
    val: Metrics,
    way_out: str,
    dtype: torch.dtype = torch.float32,
) -> None:
    """From the checkpoint's fp32 masters and the original frozen weights, whatever the training rounded."""
    recipe = recipe.updated({"train.precision": "fp32", "model.quantize": None})
    task = kind(recipe, inputs, torch.device("cpu"))
    load_module(task, checkpoint)
    with ownership.Export(folder).replacing(way_out) as draft:
        task.export(draft)
        if dtype != torch.float32:
            cast_export(draft, dtype, recipe.model.trust_remote_code)
        (draft / ownership.CARD).write_text(task.model_card(checkpoint.step, val), "utf-8")
        # Weights may be mapped from their file, and so be read only as they are saved.
        student.require_weights(recipe.model, checkpoint.info["fingerprints"]["model"])


def with_export(summary: Summary, checkpoint: Checkpoint) -> Summary:
    """The summary of a run whose model/ now holds this checkpoint."""
    val = (
        summary["val_at_end"] if checkpoint.step == summary["step"] else validations_of(checkpoint).at(checkpoint.step)
    )
    return summary | {"exported_step": checkpoint.step, "val": val}
