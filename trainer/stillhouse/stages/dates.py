"""Fixing the day that a chat template prints, so that the same sources always give the same tokens."""

from __future__ import annotations

from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models.tokenizer import reads_the_clock
from stillhouse.recipe.data import Data
from stillhouse.recipe.roles import CHATS
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.first_model import first_reader, open_tokenizer
from stillhouse.targets.meta import META, PLAN

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def fit_date(recipe: Recipe) -> Recipe:
    """`auto` becomes the day of the work that is stored already, so that none of it is done again; or else today.

    Where no template prints a date there is none, so that it changes no fingerprint.
    """
    if not (recipe.data.date and _prints_the_date(recipe)):
        return recipe.updated({"data.date": None})
    if recipe.data.date == "auto":
        return recipe.updated({"data.date": min(_stored_days(recipe), default=date.today().isoformat())})
    return recipe


def students_date(data: Data, student: PreTrainedTokenizerFast) -> str | None:
    """For a student of another family, whose template may print the date although the teacher's does not."""
    has_none = not data.date and data.split_by == "prompt"  # a run that is split by tokens never had one
    return date.today().isoformat() if has_none and reads_the_clock(student) else data.date


def _prints_the_date(recipe: Recipe) -> bool:
    if recipe.data_kind != CHATS and recipe.data.template != "chat":
        return False
    readers = [first_reader(recipe), *([recipe.answerer] if recipe.answers and not recipe.teacher.is_served else [])]
    return any(reads_the_clock(open_tokenizer(recipe, spec)[0]) for spec in readers)


def _stored_days(recipe: Recipe) -> list[str]:
    folders = [folder for kind in ("tokens", "targets") for folder in Path(recipe.cache_dir).glob(f"{kind}-*")]
    folders += [Path(recipe.teacher.cache)] if recipe.teacher.cache else []
    days = []
    for file in (folder / name for folder in folders for name in (META, PLAN)):
        with suppress(OSError, UserError, LookupError, TypeError, ValueError, AttributeError):  # most have no date
            identity = storage.read_json(file)["identity"]
            days.append(date.fromisoformat(identity.get("date") or identity["data.date"]).isoformat())
    return days
