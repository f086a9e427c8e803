"""Deciding whether a cache matches a recipe, and finding one that does."""

from pathlib import Path
from typing import Any

from stillhouse.corpus.chat.template import read_template
from stillhouse.corpus.readers.files import is_available
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.text.windows import holds_token_files
from stillhouse.errors import UserError
from stillhouse.models import locate
from stillhouse.recipe import roles
from stillhouse.recipe.schema import Recipe
from stillhouse.storage import digest, fingerprint
from stillhouse.targets.meta import is_finished, read_meta

CONTENT = {
    "weights": "the teacher's weights",
    "tokenizer": "the teacher's tokenizer",
    "sources": "the content of data.sources",
}
# When the weights or sources are not on this disk to fingerprint, these recipe keys are compared instead.
NAMED_BY = {"weights": "teacher.name", "sources": "data.sources"}


def cache_kind(recipe: Recipe) -> str:
    """A cache's kind is stored under the name of the built-in task that reads it."""
    return "distill_logits" if recipe.needs_teachers_head else "distill_hidden"


def names(recipe: Recipe) -> dict[str, object]:
    teacher = "/".join(filter(None, (recipe.teacher.name, recipe.teacher.subfolder, recipe.teacher.revision)))
    sources = [source.model_dump(exclude={"weight"}, exclude_defaults=True) for source in recipe.data.sources]
    return {"teacher.name": teacher, "data.sources": sources}


def wanted(recipe: Recipe) -> dict[str, Any]:
    """The identity that a cache must have, as far as the recipe and this disk tell. An absent key matches anything."""
    settings = {
        f"{section}.{name}": value
        for section in ("teacher", "data")
        for name, value in roles.cache_settings(getattr(recipe, section), recipe.reading).items()
    }
    if recipe.teacher.name and recipe.data.sources:
        settings |= recipe.own_cache_keys()
    else:  # the recipe relies on an existing cache, so only the keys that it sets must match
        settings = {key: value for key, value in settings.items() if recipe.given(key)}
    if recipe.teacher.precision == "auto":
        settings.pop("teacher.precision", None)
    if recipe.teacher.batch_size == 1:
        settings["teacher.batch_size"] = 1
    template = settings.get("data.chat_template")
    if template and "{" not in template and Path(template).expanduser().is_file():
        settings["data.chat_template"] = read_template(Path(template).expanduser())
    model, tokenizer = locate.local_model(recipe.teacher), locate.local_tokenizer(recipe.teacher)
    content = {
        "weights": model and locate.weights_fingerprint(model),
        "tokenizer": tokenizer and locate.tokenizer_fingerprint(tokenizer),
        "sources": sources_fingerprint(recipe),
    }
    return {"task": cache_kind(recipe)} | settings | {key: mark for key, mark in content.items() if mark}


def differences(recipe: Recipe, want: dict[str, Any], meta: dict[str, Any]) -> list[str]:
    """One line for each way in which a cache differs from the identity that is wanted."""
    have, found = meta["identity"], []
    for key, value in want.items():
        if key == "data.max_len" and not recipe.given(key) and have.get(key) == meta.get("context"):
            continue  # the default shrank to fit the teacher
        if have.get(key) == value:
            continue
        if key in CONTENT:
            found.append(f"{CONTENT[key]}: not the same")
        else:
            found.append(f"{key}: {have.get(key)!r} in the cache, {value!r} in the recipe")
    for content, key in NAMED_BY.items():
        if content not in want and not recipe.teacher.cache and meta["names"][key] != names(recipe)[key]:
            found.append(f"{key}: {meta['names'][key]!r} in the cache, {names(recipe)[key]!r} in the recipe")
    return found


def find_cache(recipe: Recipe, want: dict[str, Any]) -> Path | None:
    """The folder of a matching cache, finished or not. Raises if `teacher.cache` names one that does not match."""
    if recipe.teacher.cache:
        folder = Path(recipe.teacher.cache)
        meta = read_meta(folder)
        if not meta:
            return None
        found = differences(recipe, want, meta) if "identity" in meta else []
        if found:
            raise UserError(
                f"the cache in {folder} does not match the recipe:\n  "
                + "\n  ".join(found)
                + "\nChange the recipe, or name another folder in teacher.cache."
            )
        return folder
    metas = {}
    for folder in sorted(Path(recipe.cache_dir).glob("targets-*")):
        if meta := read_meta(folder):
            metas[folder] = meta
    matches = [folder for folder, meta in metas.items() if not differences(recipe, want, meta)]
    identities = [metas[folder]["identity"] for folder in matches]
    contents = {(identity["weights"], identity["sources"]) for identity in identities}
    if len(contents) > 1:
        listing = ", ".join(map(str, matches))
        raise UserError(
            "the teacher or the sources are not on this disk, and several caches could be theirs; "
            f"set teacher.cache to one of {listing}"
        )
    return min(matches, key=_preference, default=None)


def _preference(folder: Path) -> tuple[bool, float]:
    """Sorts finished caches first, then the oldest, so that a run keeps its cache when another match is added."""
    unfinished = not is_finished(folder)
    plan = folder / "plan.json"
    return unfinished, plan.stat().st_mtime if plan.exists() else 0


def sources_fingerprint(recipe: Recipe) -> str | None:
    """A fingerprint of the sources' content, or None if they are not on this disk."""
    data = recipe.data
    if not data.sources or not all(map(is_available, data.sources)):
        return None
    if recipe.reading != roles.TEXT:
        return Reader(data, documents=recipe.reading == roles.CHATS).fingerprint()
    if holds_token_files(data):
        return fingerprint([digest(file) for file in sorted(Path(data.sources[0].path).glob("*.bin"))])
    return fingerprint([Reader(data, documents=True).fingerprint(), [source.weight for source in data.sources]])
