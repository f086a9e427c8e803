"""From a recipe's `task` to its class and its schema. A built-in task's recipe is checked without importing torch."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import create_model
from pydantic.fields import FieldInfo

from stillhouse.errors import UserError
from stillhouse.recipe import loading, roles
from stillhouse.recipe.json_schema import json_schema
from stillhouse.recipe.schema import Recipe

if TYPE_CHECKING:
    from stillhouse.tasks.base import Task


@cache
def built_in() -> dict[str, type[Recipe]]:
    names = sorted(file.parent.name for file in Path(__file__).parent.glob("*/recipe.py"))
    return {name: import_module(f"stillhouse.tasks.{name}.recipe").RECIPE for name in names}


def task_class(name: str, directory: Path | None = None) -> "type[Task]":
    """A user's module is looked for where Python looks, and in `directory`, by default the working one."""
    from stillhouse.tasks.base import Task

    if name in built_in():
        return import_module(f"stillhouse.tasks.{name}.task").TASK
    module_name, _, class_name = name.partition(":")
    if (folder := str(directory or Path.cwd())) not in sys.path:
        sys.path.append(folder)
    invalidate_caches()  # the module may be newer than this process
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module is there, and its own import failed
        raise UserError(f"task: there is no module {module_name} in {folder} or on Python's path") from None
    found = getattr(module, class_name, None)
    if found is None and module_name == "__main__":
        raise UserError(
            f"task: {class_name} is from a script or a notebook; put it in a module, and add task=MODULE:{class_name}"
        )
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"task: {module_name} has no subclass of stillhouse.Task called {class_name}")
    if missing := sorted(found.__abstractmethods__):
        raise UserError(f"task: {name} must define {', '.join(missing)}")
    return found


@cache
def _with_foreign_sections(own: type[Recipe]) -> type[Recipe]:
    """Every recipe accepts the built-in tasks' sections, so that one file can serve several tasks."""
    foreign: dict[str, Any] = {
        name: (field.annotation, roles.key(field.default, ""))
        for schema in built_in().values()
        for name, field in schema.model_fields.items()
        if name not in own.model_fields
    }
    schema = create_model(own.__name__, __base__=own, **foreign)
    schema.foreign_sections = tuple(foreign)
    return schema


def _schema(name: Any, origin: str, directory: Path | None) -> type[Recipe]:
    if isinstance(name, str) and name in built_in():
        return _with_foreign_sections(built_in()[name])
    if (
        isinstance(name, str)
        and all(part.isidentifier() for part in name.replace(":", ".", 1).split("."))
        and ":" in name
    ):
        return _with_foreign_sections(task_class(name, directory).Recipe)
    found = "task is missing" if name is None else f"task is {name!r}"
    raise UserError(f"{origin}: {found}; it should be {', '.join(built_in())}, or module:Class for your own")


def _chosen_schema(tree: dict[str, Any], overrides: Sequence[str], origin: str, directory: Path | None) -> type[Recipe]:
    task = loading.with_overrides(tree, overrides).get("task")
    return _schema(task, origin, directory)


def parse_recipe(
    tree: dict[str, Any], overrides: Sequence[str] = (), origin: str = "recipe", directory: Path | None = None
) -> Recipe:
    schema = _chosen_schema(tree, overrides, origin, directory)
    tree = loading.with_overrides(tree, overrides, schema)
    return loading.validate(tree, schema, origin).with_defaults()


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    """The file is read twice: for its task, and then with that task's schema, which says what is text."""
    file = path.expanduser()
    schema = _chosen_schema(loading.read_recipe_file(file), overrides, str(path), None)
    tree = loading.read_recipe_file(file, schema)
    return parse_recipe({"out": f"runs/{path.stem}"} | tree, overrides, str(path))


def recipe_keys() -> list[tuple[str, FieldInfo]]:
    """Every key of every built-in task. docs/recipe.md is made from this."""
    return roles.fields(_with_foreign_sections(Recipe))


def recipe_schema() -> dict[str, Any]:
    """launch/recipes/recipe.schema.json is made from this."""
    return json_schema(_with_foreign_sections(Recipe), list(built_in()))
