"""Reading a recipe from YAML and command-line overrides, with errors that name the key."""

import copy
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import attrgetter
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from stillhouse.errors import UserError
from stillhouse.recipe import hints, roles
from stillhouse.recipe.schema import Recipe
from stillhouse.recipe.section import BACKSLASHES
from stillhouse.recipe.text_fields import member_type
from stillhouse.recipe.yaml_text import MAX_DEPTH, read_override, read_yaml

EXCLUSIVE = {"train.steps": "epochs", "train.epochs": "steps"}


def with_overrides(tree: dict[str, Any], overrides: Sequence[str], schema: type[Recipe] = Recipe) -> dict[str, Any]:
    tree = copy.deepcopy(tree)
    for override in overrides:
        _apply(tree, override, schema)
    return tree


def validate(tree: dict[str, Any], schema: type[Recipe], origin: str) -> Recipe:
    """`origin` says where the tree came from, for error messages."""
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        known = [name for name, _ in roles.fields(schema)]
        raise UserError(f"{origin}: " + "\n  ".join(_explain(error, known))) from None


def with_stored(recipe: Recipe, values: Mapping[str, object], origin: str) -> Recipe:
    """As `Recipe.updated`, for values from a stored folder. They are checked as if they had been written."""
    tree = recipe.as_tree()
    for name, value in values.items():
        section, member = name.split(".")
        tree[section][member] = value
    checked = validate(tree, type(recipe), origin)
    return recipe.updated({name: attrgetter(name)(checked) for name in values})


def dump_recipe(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe.as_tree(), sort_keys=False, allow_unicode=True)


def read_recipe_file(path: Path, schema: type[Recipe] = Recipe) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path}: no such recipe file; `stillhouse init DIR` writes some to start from")
    try:
        tree = read_yaml(path.read_bytes(), schema)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = f"; {BACKSLASHES}" if "double-quoted" in str(error.context) and "escape" in str(error.problem) else ""
        raise UserError(f"{path}:{line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path}: expected a recipe, with keys such as `task: sft`")
    # A section whose keys are all commented out reads as null.
    return {name: value for name, value in tree.items() if value is not None}


def _apply(tree: dict[str, Any], override: str, schema: type[Recipe]) -> None:
    name, equals, text = override.removeprefix("--").partition("=")
    if not equals or not name:
        raise UserError(f"{override!r} is not an override; write KEY=VALUE, such as optim.lr=3e-4")
    *parents, last = re.sub(r"\[(\d+)\]", r".\1", name).split(".")
    if len(parents) >= MAX_DEPTH:
        raise UserError(f"{name[:60]}...: the key is nested deeper than {MAX_DEPTH} levels")
    value = read_override(text, reduce(member_type, [*parents, last], schema))
    node: Any = tree
    try:
        for part, following in zip(parents, [*parents, last][1:], strict=True):
            slot: Any = int(part) if isinstance(node, list) else part
            child = node[slot] if isinstance(node, list) else node.get(slot)
            if part in ("sources", "validation") and following.isdigit() and not isinstance(child, list):
                child = [child]  # a lone source needs no list around it
            if isinstance(node, list) and isinstance(child, str):
                child = {"path": child}
            node[slot] = {} if child is None else child
            node = node[slot]
        node[int(last) if isinstance(node, list) else last] = value
    except (ValueError, IndexError, TypeError, AttributeError):
        raise UserError(
            f"{override}: the recipe has no {name}; items of a list go by number, as in data.sources.0.path"
        ) from None
    if name in EXCLUSIVE and value is not None:
        node.pop(EXCLUSIVE[name], None)


def _explain(error: ValidationError, known: list[str]) -> list[str]:
    """One line for each wrong key. `known` has all dotted keys."""
    wrong: dict[str, list[str]] = {}
    for problem in error.errors():
        name = ".".join(part for part in problem["loc"] if isinstance(part, str))
        if problem["type"] == "extra_forbidden":
            meant = hints.meant_key(name, known)
            wrong[f"unknown key {name}"] = [
                f"did you mean {meant}?" if meant else "launch/recipes/recipe.schema.json lists the keys"
            ]
            continue
        # A union reports once per member, under the member's type name.
        while name and name not in known:
            name = name.rpartition(".")[0]
        if problem["type"] == "model_type" and f"{name}.name" in known:
            problem["msg"] = f"it should be a section; did you mean {name}.name?"
        if problem["type"] not in ("value_error", "missing"):
            name = f"{name} is {problem['input']!r:.200}"
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        wrong.setdefault(name, []).append(message.replace("Field required", "this key is required"))
    return [f"{name}: {', or '.join(messages)}".removeprefix(": ") for name, messages in wrong.items()]
