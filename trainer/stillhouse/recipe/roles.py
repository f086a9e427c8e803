"""What a recipe key affects. Each key declares that on its field, and the resume and the caches read it from there."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

REQUIRED = PydanticUndefined
# What sources are read as. TOKEN_FILES is the part of TEXT that comes before text is cut into windows.
PROMPTS, CHATS, TEXT, TOKEN_FILES = "prompts", "chats", "text", "token files"
ALL_KINDS = (PROMPTS, CHATS, TEXT)


class Affects(Enum):
    """What a change of the key does to a run that resumes."""

    TRAJECTORY = auto()  # it would be another run, so the change is refused
    INPUT = auto()  # the key names an input, whose fingerprint is compared in its place
    LENGTH = auto()  # allowed if the steps already taken would have had the same learning rates
    ROUNDING = auto()  # each step keeps its examples; on the same hardware, `auto` stays as it was chosen
    NOTHING = auto()


@dataclass(frozen=True)
class Role:
    affects: Affects | None = None  # by default what the key's section does, and at the top level TRAJECTORY
    shapes: tuple[str, ...] = ()  # the kinds of data whose stored tokens or targets depend on the key
    # What a stored run or cache had, if it does not mention the key. Fingerprints leave this value out, so a new key
    # orphans no store. It never changes, whatever becomes of the default.
    unstated: object = REQUIRED
    is_path: bool = False  # it may be a path, relative to where the run was launched


def key(default: Any, description: str, affects: Affects | None = None, **role: Any) -> Any:
    """Declares a recipe key. `role` has the other fields of `Role`."""
    field: FieldInfo = Field(default=default, description=description, validate_default=True)
    field.metadata.append(Role(affects, **role))
    return field


def _role(field: FieldInfo) -> Role:
    return next((item for item in field.metadata if isinstance(item, Role)), Role())


@cache
def fields(section: type[BaseModel], prefix: str = "") -> list[tuple[str, FieldInfo]]:
    """Every dotted key with its declaration, sections before their members."""
    found = []
    for name, field in section.model_fields.items():
        found.append((prefix + name, field))
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                found += fields(kind, f"{prefix}{name}.")
    return found


def without_positions(name: str) -> str:
    """`data.sources.0.path` is declared as `data.sources.path`."""
    return ".".join(part for part in name.split(".") if not part.isdigit())


def role_of(recipe: BaseModel, name: str) -> Role:
    """`name` is dotted, and may go on into a list or a mapping, as `data.sources.0.path` does."""
    declared = dict(fields(type(recipe)))
    parts = without_positions(name).split(".")
    paths = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    nearest_first = [_role(declared[path]) for path in paths if path in declared] or [Role()]
    affects = next((role.affects for role in nearest_first if role.affects), Affects.TRAJECTORY)
    return replace(nearest_first[0], affects=affects)


def unstated_values(section: type[BaseModel]) -> dict[str, object]:
    roles = {name: _role(field) for name, field in section.model_fields.items()}
    return {name: role.unstated for name, role in roles.items() if role.unstated is not REQUIRED}


def shaping(section: BaseModel, data_kind: str) -> dict[str, Any]:
    """The keys of a section that shape stored tokens or targets, with their values."""
    names = {name for name, field in type(section).model_fields.items() if data_kind in _role(field).shapes}
    return section.model_dump(mode="json", include=names)


def cache_settings(section: BaseModel, data_kind: str) -> dict[str, Any]:
    """Those of them that go into a fingerprint."""
    unstated = unstated_values(type(section))
    return {name: value for name, value in shaping(section, data_kind).items() if value != unstated.get(name, REQUIRED)}
