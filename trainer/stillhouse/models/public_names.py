"""An export goes to other people, so it names no absolute path of its maker's."""

import re
from pathlib import PureWindowsPath
from typing import Any


def public_name(name: str) -> str:
    """A hub id or a relative path as it is, and only the last part of an absolute one."""
    path = PureWindowsPath(name)  # it knows the roots of both systems
    return f"./{path.name}" if path.anchor else name


def with_public_names(code: str) -> str:
    """The same for each string in some lines of Python."""
    return re.sub(r'"([^"\n]*)"', lambda string: f'"{public_name(string[1])}"', code)


def without_origin(config: dict[str, Any], *others: str) -> dict[str, Any]:
    """A config without the path that it was loaded from, which its parts have too, and without the `others`."""
    kept = {key: value for key, value in config.items() if key not in ("_name_or_path", "name_or_path", *others)}
    return {key: without_origin(value) if isinstance(value, dict) else value for key, value in kept.items()}
