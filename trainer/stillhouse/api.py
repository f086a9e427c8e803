"""Training from Python."""

import atexit
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stillhouse import exits
from stillhouse.tasks.lookup import load_recipe, parse_recipe


def train(recipe: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Does what `stillhouse RECIPE OVERRIDES` does, and returns what summary.json holds, on every rank.

    `recipe` is a YAML file's path, or what such a file holds. Each override is a string such as "optim.lr=3e-4".
    A mistake in them or in the files raises `stillhouse.UserError`, and any other known cause `stillhouse.Failure`.
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if isinstance(recipe, Mapping):
        parsed = parse_recipe(json.loads(json.dumps(dict(recipe), default=_as_text)), overrides)
    else:
        parsed = load_recipe(Path(recipe), overrides)
    forbid_hub_kernels()
    atexit.register(exits.leave_process_group)
    from stillhouse.commands.train import train

    return dict(train(parsed))


def _as_text(value: Any) -> str:
    """A recipe in Python may hold paths, and the task's class in place of its name."""
    return f"{value.__module__}:{value.__name__}" if isinstance(value, type) else os.fspath(value)


def forbid_hub_kernels() -> None:
    """Some models and quantized formats fetch theirs whatever `from_pretrained` is told."""
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
