"""Fixing the day that a chat template prints, so that the same sources always give the same tokens."""

from datetime import date
from pathlib import Path

from stillhouse.models.tokenizer import CLOCK
from stillhouse.recipe.roles import CHATS
from stillhouse.recipe.schema import Pretrained, Recipe
from stillhouse.stages.reading_model import first_reader, open_tokenizer
from stillhouse.targets.meta import read_meta


def fit_date(recipe: Recipe) -> Recipe:
    """`auto` becomes the day of the work that is stored already, so that none of it is done again; or else today."""
    if recipe.data.date != "auto":
        return recipe
    day = min(_stored_days(recipe), default=date.today().isoformat()) if _prints_the_date(recipe) else None
    return recipe.updated({"data.date": day})


def _prints_the_date(recipe: Recipe) -> bool:
    if recipe.reading != CHATS and recipe.data.template != "chat":
        return False
    readers = [first_reader(recipe), *([recipe.answerer] if recipe.answers else [])]
    return any(CLOCK.search(template) for spec in readers for template in _templates(recipe, spec))


def _templates(recipe: Recipe, spec: Pretrained) -> list[str]:
    found = open_tokenizer(recipe, spec)[0].chat_template or ""
    return list(found.values()) if isinstance(found, dict) else [found]


def _stored_days(recipe: Recipe) -> list[str]:
    folders = [folder for kind in ("tokens", "targets") for folder in Path(recipe.cache_dir).glob(f"{kind}-*")]
    folders += [Path(recipe.teacher.cache)] if recipe.teacher.cache else []
    identities = [(read_meta(folder) or {}).get("identity", {}) for folder in folders]
    return [day for identity in identities if (day := identity.get("date") or identity.get("data.date"))]
