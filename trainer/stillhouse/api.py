"""Training from Python."""

import atexit
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stillhouse.commands import exits
from stillhouse.errors import UserError
from stillhouse.tasks.lookup import load_recipe, parse_recipe


def train(recipe: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Does what `stillhouse RECIPE OVERRIDES` does, and returns what summary.json holds, on every rank.

    `recipe` is a YAML file's path, or what such a file holds. Each override is a string such as "optim.lr=3e-4".
    A mistake in them or in the files raises `stillhouse.UserError`, and any other known cause `stillhouse.Failure`.
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if isinstance(recipe, Mapping):
        sections = {name: value for name, value in recipe.items() if value is not None}
        parsed = parse_recipe(json.loads(json.dumps(sections, default=_as_plain)), overrides)
    else:
        parsed = load_recipe(Path(recipe), overrides)
    forbid_hub_kernels()
    atexit.register(exits.leave_process_group)
    from stillhouse.commands.train import train
    from stillhouse.engine.meters import giving_memory_back

    return dict(giving_memory_back(lambda: train(parsed)))


def _as_plain(value: object) -> object:
    """A recipe in Python may hold paths, NumPy's numbers, and the task's class in place of its name."""
    if isinstance(value, type):
        if value.__qualname__ != value.__name__:
            raise UserError(f"task: {value.__name__} must be defined at the top level of its module")
        return f"{value.__module__}:{value.__name__}"
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UserError(f"a recipe holds what YAML can, and {value!r} is a {type(value).__name__}")


def forbid_hub_kernels() -> None:
    """Some models and quantized formats fetch theirs whatever `from_pretrained` is told."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
