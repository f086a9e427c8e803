"""A stored run's recipe, for `eval`, `export` and `chat`.

The run may be anyone's. So its recipe says what to read, and never what code may run, where to write or whom to ask.
"""

import copy
import glob
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from stillhouse.engine.checkpoints import SMALL_INPUTS, Checkpoint
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models import locate, own_code
from stillhouse.recipe.answers import Answers
from stillhouse.recipe.model import Pretrained
from stillhouse.recipe.roles import role_of
from stillhouse.recipe.schema import Recipe
from stillhouse.targets import pt
from stillhouse.targets.identity import is_complete
from stillhouse.targets.meta import read_meta
from stillhouse.tasks.inputs import VOCAB_MAP
from stillhouse.tasks.lookup import parse_recipe

MODELS = ("model", "teacher")


def recipe_of(
    checkpoint: Checkpoint, overrides: Sequence[str], trusted: bool, loads: Collection[str] = MODELS
) -> Recipe:
    """Its relative paths start from where the run was launched, if they still lead somewhere from there.

    `trusted` is whether the user lets the run's own code run, and `loads` names the models that will be loaded.
    """
    stored, directory = checkpoint.info["recipe"], Path(checkpoint.info["directory"])
    tree, origin = copy.deepcopy(stored), checkpoint.folder
    recipe = parse_stored(tree, overrides, origin, trusted, directory)
    if directory != Path.cwd():
        _anchor_paths(tree, recipe, directory)
    if (checkpoint.folder / SMALL_INPUTS / VOCAB_MAP).is_file():
        tree["model"]["vocab_map"] = str(checkpoint.folder / SMALL_INPUTS / VOCAB_MAP)
    _keep_writes_at_home(tree, recipe, checkpoint.home)
    recipe = parse_stored(tree, overrides, origin, trusted, directory)
    if "teacher" in loads and not _is_overridden("answers.check", overrides):
        _allow_check(recipe.answers, origin, directory, trusted)
    for name in MODELS if loads else ():
        spec = getattr(recipe, name)
        if stored[name].get("trust_remote_code") and not spec.trust_remote_code:
            _refuse_own_code(
                [*(_places(spec) if name in loads else ()), checkpoint.folder / SMALL_INPUTS / "tokenizer"]
            )
    return recipe


def parse_stored(
    tree: dict[str, Any], overrides: Sequence[str], origin: Path, trusted: bool, directory: Path | None = None
) -> Recipe:
    """The user's overrides count as their own recipe would."""
    if isinstance(teacher := tree.get("teacher"), dict):  # no prompt or key goes to an address that a folder names
        tree = tree | {"teacher": teacher | {"url": None if teacher.get("url") is None else "", "key_env": None}}
    if trusted:
        return parse_recipe(tree, overrides, str(origin), directory)
    task = str(tree.get("task"))
    if ":" in task and not _is_overridden("task", overrides):
        raise UserError(
            f"{origin} has a task of its own, {task:.200}, which is Python code from {directory or Path.cwd()}. "
            f"If you trust that, add {own_code.FLAG}"
        )
    untrusted = {name: tree[name] | {"trust_remote_code": False} for name in MODELS if isinstance(tree.get(name), dict)}
    return parse_recipe(tree | untrusted, overrides, str(origin))


def _is_overridden(key: str, overrides: Sequence[str]) -> bool:
    return any(override.removeprefix("--").startswith(f"{key}=") for override in overrides)


def _allow_check(answers: Answers | None, origin: Path, directory: Path, trusted: bool) -> None:
    if not (answers and answers.runs_code):
        return
    if not trusted:
        raise UserError(
            f"{origin} has a check of its own, {answers.check!s:.200}, which is Python code from {directory}. "
            f"If you trust that, add {own_code.FLAG}"
        )
    sys.path.append(str(directory))


def _places(spec: Pretrained) -> list[Path | None]:
    return [locate.local_model(spec), locate.local_tokenizer(spec)]


def _refuse_own_code(places: list[Path | None]) -> None:
    """Without its code, transformers may load such a model with a class of its own, which computes something else."""
    for place in filter(None, places):
        if names := own_code.asked_for(place):
            raise own_code.refusal(place, names)


def _anchor_paths(section: Any, recipe: Recipe, directory: Path, prefix: str = "") -> None:
    for name, value in section.items() if isinstance(section, dict) else enumerate(section):
        if isinstance(value, dict | list):
            _anchor_paths(value, recipe, directory, f"{prefix}{name}.")
        elif isinstance(value, str) and role_of(recipe, f"{prefix}{name}").is_path:
            is_template = "{" in value  # a chat template may be given as itself
            is_on_a_server = prefix == "teacher." and recipe.teacher.is_served
            if not (is_template or is_on_a_server) and glob.glob(value, root_dir=directory, recursive=True):
                section[name] = str(directory / value)


def _keep_writes_at_home(tree: dict[str, Any], recipe: Recipe, home: Path) -> None:
    """A stored path is written to only if it is a cache already. Otherwise the run's own folder is."""
    cache_dir, named = Path(str(tree.get("cache_dir", "cache"))), tree["teacher"].get("cache")
    has_stages = any(storage.STAGE.fullmatch(folder.name) for folder in cache_dir.glob("*/"))
    tree["cache_dir"] = str(cache_dir if has_stages else home / "cache")
    if named and is_complete(recipe) and not (pt.holds_one(Path(str(named))) or read_meta(Path(str(named)))):
        tree["teacher"]["cache"] = None
