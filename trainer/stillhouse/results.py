"""`eval` and `export`: what can be had from a checkpoint."""

import copy
import glob
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed

from stillhouse import console, ownership, shrinking, storage
from stillhouse.corpus.examples import Sample
from stillhouse.engine import changes
from stillhouse.engine.checkpoints import KEPT, Checkpoint, Checkpoints, open_checkpoint
from stillhouse.engine.precision import DTYPES, autocast
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.settings import settle_device
from stillhouse.errors import UserError
from stillhouse.recipe import Recipe
from stillhouse.recipe_file import parse_recipe
from stillhouse.tasks import make_task
from stillhouse.tasks.base import Task
from stillhouse.tasks.kept import VOCAB_MAP, read_kept, require_same_bpe
from stillhouse.tasks.teaching import teacher_must_run
from stillhouse.validation import Validations, validate

PATH_KEYS = {
    "model": ("name", "tokenizer", "vocab_map"),
    "teacher": ("name", "tokenizer", "cache"),
    "data": ("chat_template",),
}


TOKENIZER_KEYS = ("model.tokenizer", "model.special_tokens", "data.chat_template")
WAY_OUT = "move it, or name an empty folder with --to"


def evaluate(run: Path, name: str | None, overrides: Sequence[str]) -> None:
    ranks, checkpoint = Ranks(), _named(run, name)
    recipe = _recipe_of(checkpoint, ["train.precision=auto", "train.threads=auto", *overrides])
    settle_device(recipe, ranks, changes.hardware(ranks), checkpoint)
    task = _task_of(checkpoint, recipe, ranks.device, overrides)
    if not task.corpus.splits["val"] and not recipe.data.probes:
        raise UserError(
            "this run has no validation set; "
            "name one with overrides, such as data.sources.0.path=FILE data.val_size=100"
        )
    same_data = task.corpus.fingerprint == checkpoint.info["fingerprints"]["data"]
    if not same_data:
        console.warn("the data or the teacher is not what this run had, so these figures do not compare with its own")
    elif windows := checkpoint.info.get("val_windows"):
        task.validation_set = Sample(task.validation_set, windows)
    recipe.adapter.cache_features = False
    with shrinking.advice(recipe):
        _load(task, checkpoint)
        task.get_ready(ranks)
        val = validate(task, ranks, _move_to_device(task, checkpoint), thorough=True)
    task.report(val, _validations(checkpoint).start if same_data else {})
    if ranks.main:
        path = _home(checkpoint) / f"eval-step-{checkpoint.step:08d}.json"
        ownership.rewrite_json(path, {"step": checkpoint.step, "val": val})
        console.say(str(path))


def _task_of(checkpoint: Checkpoint, recipe: Recipe, device: torch.device, overrides: Sequence[str]) -> Task:
    """With the inputs that the checkpoint has kept, unless the overrides name another tokenizer."""
    named = any(override.removeprefix("--").startswith(TOKENIZER_KEYS) for override in overrides)
    task = make_task(recipe, device, None if named else read_kept(checkpoint, recipe))
    if recipe.model.bpe_size and not task.kept:
        require_same_bpe(checkpoint, task.corpus.fingerprint)
    return task


def _move_to_device(task: Task, checkpoint: Checkpoint) -> AbstractContextManager[Any]:
    """Puts the module there as training had it, which takes no more memory. Returns the context to compute in."""
    dtype = DTYPES[task.recipe.train.precision]
    under_zero = checkpoint.info["hardware"]["back end"].startswith("ZeRO")
    task.module.requires_grad_(False)  # or autocast would keep a copy of each weight
    if under_zero:
        for parameter in task.module.parameters():
            parameter.data = parameter.data.to(dtype)
    task.module.to(task.device)
    return nullcontext() if under_zero else autocast(task.device, dtype)


def export(run: Path, name: str | None, folder: Path | None, overrides: Sequence[str]) -> None:
    checkpoint = _named(run, name)
    if folder:
        storage.require_empty(folder, "--to")
    is_newest = not name and [checkpoint] == Checkpoints(run).all()[-1:]
    folder = folder or _home(checkpoint) / ("model" if is_newest else f"model-step-{checkpoint.step:08d}")
    ownership.Export(folder).require_room(WAY_OUT)
    task = _task_of(checkpoint, _recipe_of(checkpoint, overrides), torch.device("cpu"), overrides)
    if not task.kept and teacher_must_run(task.recipe):
        raise UserError(
            "the export needs this run's teacher cache, which is not here; add teacher.cache=DIR, or run `cache` first"
        )
    write_export(task, checkpoint, folder, _validations(checkpoint).at(checkpoint.step), WAY_OUT)
    console.say(str(folder))


def write_export(task: Task, checkpoint: Checkpoint, folder: Path, val: dict[str, Any], way_out: str) -> None:
    """From the checkpoint's fp32 masters and the original frozen weights, whatever the training rounded."""
    exact = copy.copy(task)  # it shares what the task has already read
    exact.recipe, exact.device = task.recipe.model_copy(deep=True), torch.device("cpu")
    exact.recipe.train.precision, exact.recipe.model.quantize = "fp32", None
    _load(exact, checkpoint)
    with ownership.Export(folder).replacing(way_out) as draft:
        exact.export(draft)
        (draft / ownership.CARD).write_text(exact.model_card(checkpoint.step, val), "utf-8")
        exact.require_same_model()  # weights may be mapped, and so read only as they are saved


def _load(task: Task, checkpoint: Checkpoint) -> None:
    if task.model_fingerprint != checkpoint.info["fingerprints"]["model"]:
        raise UserError(
            f"{task.recipe.model.name} is not the model that this run started from; point model.name at the one that is"
        )
    task.require_same_model()
    set_seed(task.recipe.seed)
    task.build()
    checkpoint.load_weights(task.module)


def _named(run: Path, name: str | None) -> Checkpoint:
    """`name` is a step, `best`, or a checkpoint's folder."""
    own = Checkpoints(run)
    if not name:
        return open_checkpoint(run)
    if name == "best" and (best := own.best()):
        return open_checkpoint(best.folder)
    for folder in (own.path(int(name)) if name.isdigit() else own.folder / name, Path(name).expanduser()):
        if folder.is_dir():
            return open_checkpoint(folder)
    raise UserError(f"{run} has no checkpoint {name}; it has {', '.join(c.folder.name for c in own.all()) or 'none'}")


def _home(checkpoint: Checkpoint) -> Path:
    parent = checkpoint.folder.parent
    return parent.parent if parent.name == "checkpoints" else parent


def _recipe_of(checkpoint: Checkpoint, overrides: Sequence[str]) -> Recipe:
    """Its relative paths start from where the run was launched, if they still lead somewhere from there."""
    tree, directory = copy.deepcopy(checkpoint.info["recipe"]), Path(checkpoint.info["directory"])
    places = [(tree, "cache_dir"), *((source, "path") for source in tree["data"]["sources"])]
    for section, key in places + [(tree[name], key) for name, keys in PATH_KEYS.items() for key in keys]:
        value = section[key]
        is_path = value and "{" not in value  # a chat template may be given as itself
        if is_path and directory != Path.cwd() and glob.glob(value, root_dir=directory, recursive=True):
            section[key] = str(directory / value)
    if (checkpoint.folder / KEPT / VOCAB_MAP).is_file():
        tree["model"]["vocab_map"] = str(checkpoint.folder / KEPT / VOCAB_MAP)
    return parse_recipe(tree, overrides, str(checkpoint.folder))


def _validations(checkpoint: Checkpoint) -> Validations:
    validations = Validations()
    checkpoint.restore({"validations": validations})
    return validations
