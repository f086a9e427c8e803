"""`eval`: validating a checkpoint."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from stillhouse import console, ownership
from stillhouse.corpus.examples import Sample
from stillhouse.engine import process
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.precision import DTYPES, autocast
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.prepared import Prepared
from stillhouse.stages.targets import find_targets, write_targets
from stillhouse.stages.tokens import prepare_tokens
from stillhouse.tasks import lookup
from stillhouse.tasks.base import Task, open_task
from stillhouse.tasks.inputs import Inputs
from stillhouse.training import changes, fitting, kept, results, shrinking
from stillhouse.training.validation import validate


def evaluate(run: Path, name: str | None, overrides: Sequence[str]) -> None:
    ranks, checkpoint = Ranks(), results.named_checkpoint(run, name)
    recipe = results.recipe_of(checkpoint, ["train.precision=auto", "train.threads=auto", *overrides])
    recipe = fitting.fit_device(recipe, ranks, changes.hardware(ranks), checkpoint)
    inputs = results.inputs_of(checkpoint, recipe, overrides)
    with process.training_settings(recipe.train, ranks.device), shrinking.advice(recipe):
        prepared = _prepare(recipe, inputs, ranks.device)
        if recipe.model.bpe_size and not inputs:
            kept.require_same_bpe(checkpoint, prepared.corpus.fingerprint)
        task = open_task(lookup.task_class(recipe.task), prepared, ranks.device, inputs)
        if not task.validation_set and not recipe.data.probes:
            raise UserError(
                "this run has no validation set; "
                "name one with overrides, such as data.sources.0.path=FILE data.val_size=100"
            )
        same_data = task.corpus.fingerprint == checkpoint.info["fingerprints"]["data"]
        if not same_data:
            console.warn(
                "the data or the teacher is not what this run had, so these metrics do not compare with its own"
            )
        elif windows := checkpoint.info.get("val_windows"):
            task.validation_set = Sample(task.validation_set, windows)

        results.load_module(task, checkpoint)
        task.set_up()
        budget = recipe.train.micro_batch_tokens
        budget = recipe.train.batch_tokens if budget == "auto" else budget
        val = validate(task, ranks, _move_to_device(task, checkpoint), budget, thorough=True)
    task.report(val, results.validations_of(checkpoint).start if same_data else {})
    if ranks.main:
        path = results.home_of(checkpoint) / f"eval-step-{checkpoint.step:08d}.json"
        ownership.rewrite_json(path, {"step": checkpoint.step, "val": val})
        console.say(str(path))


def _prepare(recipe: Recipe, inputs: Inputs | None, device: torch.device) -> Prepared:
    if not recipe.distils:
        return Prepared.from_tokens(prepare_tokens(recipe, inputs.marked_tokenizer if inputs else None))
    return Prepared.from_cache(recipe, find_targets(recipe) or write_targets(prepare_tokens(recipe), device))


def _move_to_device(task: Task, checkpoint: Checkpoint) -> AbstractContextManager[object]:
    """Puts the module there as training had it, which takes no more memory. Returns the context to compute in."""
    dtype = DTYPES[task.recipe.train.precision]
    under_zero = str(checkpoint.info["hardware"]["back end"]).startswith("ZeRO")
    task.module.requires_grad_(False)  # or autocast would keep a copy of each weight
    if under_zero:
        for parameter in task.module.parameters():
            parameter.data = parameter.data.to(dtype)
    task.module.to(task.device)
    return nullcontext() if under_zero else autocast(task.device, dtype)
