"""Checking a stored JSON file against its type. It may come from anyone, so nothing in it is used unchecked."""

import json
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from stillhouse.errors import UserError

LARGEST_SIZE = 2**24


def _require_inside(name: str) -> str:
    path = PureWindowsPath(name)  # it knows the separators and the roots of both systems
    if not path.parts or path.anchor or ".." in path.parts or "\0" in name:
        raise ValueError("it should name a file inside the folder")
    return name


Inside = Annotated[str, Field(max_length=200), AfterValidator(_require_inside)]
Fingerprint = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
Total = Annotated[int, Field(ge=0, le=2**53)]  # of tokens, examples or steps
Size = Annotated[int, Field(ge=0, le=LARGEST_SIZE)]  # of a tensor's dimension
Number = Annotated[float, Field(ge=-1e39, le=1e39)]  # one that fp32 could hold

_adapter = cache(TypeAdapter)


def parse(content: bytes | str, kind: Any, path: Path, newest: int | None = None) -> Any:
    """The JSON as it is, with any keys that `kind` does not know. `newest` is the last format version that we read."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}); restore it or delete it") from None
    if newest and isinstance(value, dict):
        _require_known_version(value.get("version", value.get("format_version")), newest, path)
    if kind is not Any:
        require(value, kind, path)
    return value


def require(value: Any, kind: Any, path: Path) -> None:
    try:
        _adapter(kind).validate_json(json.dumps(value), strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its content"
        raise altered(path, f"{place:.200}: {problem['msg'].removeprefix('Value error, ')}") from None


def altered(path: Path, problem: str) -> UserError:
    return UserError(f"{path} is not as Stillhouse wrote it ({problem}); restore it, or copy it again")


class NewerFormat(UserError):
    """The file may well be sound, so it must not be treated as damaged."""


def _require_known_version(version: object, newest: int, path: Path) -> None:
    if isinstance(version, int) and version > newest:
        raise NewerFormat(f"{path} has format version {version}, and we read up to {newest}; upgrade stillhouse")
