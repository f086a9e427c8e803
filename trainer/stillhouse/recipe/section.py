"""The base class of a recipe's sections, and the types of their values."""

import os
from datetime import date
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

BACKSLASHES = "between double quotes, YAML takes a backslash for an escape; use single quotes, or / in a path"


def _as_stored(path: str) -> str:
    """With `/`, which every system reads."""
    if "\0" in path:
        raise ValueError("no path has a NUL character")
    if any(character < " " for character in path):
        raise ValueError(f"{path!r} has a control character: {BACKSLASHES}")
    return os.path.expanduser(path).replace(os.sep, "/")


Auto = Literal["auto"]
Precision = Literal["fp32", "bf16", "fp16"]
Quantize = Literal["8bit", "4bit"]
Location = Annotated[str, Field(min_length=1), AfterValidator(_as_stored)]
Day = Annotated[str, AfterValidator(lambda text: date.fromisoformat(text).isoformat())]
Commit = Annotated[str, Field(pattern="^[0-9a-f]{40}$")]
Count = Annotated[int, Field(gt=0)]
Amount = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)
