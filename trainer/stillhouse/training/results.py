"""What `train`, `eval` and `export` do alike with a checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate.utils import set_seed

from stillhouse.engine.checkpoints import Checkpoint, Checkpoints, open_checkpoint
from stillhouse.engine.meters import is_out_of_memory
from stillhouse.errors import Failure, UserError
from stillhouse.files import ownership
from stillhouse.models.casting import cast_export
from stillhouse.recipe.schema import Recipe
from stillhouse.tasks import student
from stillhouse.tasks.base import Metrics, Task
from stillhouse.tasks.inputs import Inputs
from stillhouse.training.summary import Summary
from stillhouse.training.validation import Validations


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


def validations_of(checkpoint: Checkpoint) -> Validations:
    validations = Validations()
    checkpoint.restore({"validations": validations})
    return validations


def load_module(task: Task, checkpoint: Checkpoint) -> None:
    """Builds the task's module, with the checkpoint's weights."""
    spec = task.recipe.model
    begun: Mapping[str, object] = checkpoint.info["fingerprints"]
    if any(begun.get(name, value) != value for name, value in student.file_fingerprints(spec).items()):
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
    with ownership.Export(folder).replacing(way_out) as draft, exporting(kind, recipe, inputs, checkpoint) as task:
        task.export(draft)
        if dtype != torch.float32:
            cast_export(draft, dtype, recipe.model.trust_remote_code)
        (draft / ownership.CARD).write_bytes(task.model_card(checkpoint.step, val).encode())


@contextmanager
def exporting(kind: type[Task], recipe: Recipe, inputs: Inputs, checkpoint: Checkpoint) -> Iterator[Task]:
    """The task with the checkpoint's fp32 masters and the original frozen weights, whatever the training rounded."""
    recipe = recipe.updated({"train.precision": "fp32", "model.quantize": None})
    task = kind(recipe, inputs, torch.device("cpu"))
    with _in_host_memory():
        load_module(task, checkpoint)
        yield task
    # Weights may be mapped from their file, and so be read only as they are saved.
    student.require_weights(recipe.model, checkpoint.info["fingerprints"]["model"])


@contextmanager
def _in_host_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise Failure("the export ran out of memory; it takes 4 bytes a parameter on the host") from None


def with_export(summary: Summary, checkpoint: Checkpoint) -> Summary:
    """The summary of a run whose model/ now holds this checkpoint."""
    val = (
        summary["val_at_end"] if checkpoint.step == summary["step"] else validations_of(checkpoint).at(checkpoint.step)
    )
    return summary | {"exported_step": checkpoint.step, "val": val}
