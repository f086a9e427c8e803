"""What makes a cache the one that a recipe asks for, and finding it."""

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
# The name of each content, by which it is recognised where it is not on the disk.
NAMED_BY = {"weights": "teacher.name", "sources": "data.sources"}


def cache_kind(recipe: Recipe) -> str:
    """A cache's kind is stored under the name of the built-in task that reads it."""
    return "distill_logits" if recipe.needs_teachers_head else "distill_hidden"


def names(recipe: Recipe) -> dict[str, Any]:
    teacher = "/".join(filter(None, (recipe.teacher.name, recipe.teacher.subfolder, recipe.teacher.revision)))
    sources = [source.model_dump(exclude={"weight"}, exclude_defaults=True) for source in recipe.data.sources]
    return {"teacher.name": teacher, "data.sources": sources}


def wanted(recipe: Recipe) -> dict[str, Any]:
    """All that the recipe and this disk tell about the cache. What is left out may be anything."""
    settings = {
        f"{section}.{name}": value
        for section in ("teacher", "data")
        for name, value in roles.cache_settings(getattr(recipe, section), recipe.reading).items()
    }
    if recipe.teacher.name and recipe.data.sources:
        settings |= recipe.cache_settings()
    else:  # the cache stands alone, so defaults ask for nothing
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
    have, found = meta["identity"], []
    for key, value in want.items():
        if key == "data.max_len" and not recipe.given(key) and have.get(key) == meta.get("context"):
            continue  # the default shrank to fit the teacher
        if have.get(key) != value:
            found.append(
                f"{CONTENT[key]}: not the same"
                if key in CONTENT
                else f"{key}: {have.get(key)!r} in the cache, {value!r} in the recipe"
            )
    for content, key in NAMED_BY.items():
        if content not in want and not recipe.teacher.cache and meta["names"][key] != names(recipe)[key]:
            found.append(f"{key}: {meta['names'][key]!r} in the cache, {names(recipe)[key]!r} in the recipe")
    return found


def find_cache(recipe: Recipe, want: dict[str, Any]) -> Path | None:
    """The folder of a cache, finished or begun, that matches. A `teacher.cache` that does not match is refused."""
    if recipe.teacher.cache:
        folder = Path(recipe.teacher.cache)
        if not (meta := read_meta(folder)):
            return None
        if "identity" in meta and (found := differences(recipe, want, meta)):
            raise UserError(
                f"the cache in {folder} does not match the recipe:\n  "
                + "\n  ".join(found)
                + "\nChange the recipe, or name another folder in teacher.cache."
            )
        return folder
    metas = {folder: meta for folder in sorted(Path(recipe.cache_dir).glob("targets-*")) if (meta := read_meta(folder))}
    matches = [folder for folder, meta in metas.items() if not differences(recipe, want, meta)]
    if len({(metas[m]["identity"]["weights"], metas[m]["identity"]["sources"]) for m in matches}) > 1:
        listing = ", ".join(map(str, matches))
        raise UserError(
            "the teacher or the sources are not on this disk, and several caches could be theirs; "
            f"set teacher.cache to one of {listing}"
        )
    # The oldest, so that a run keeps its cache when another that also matches is added.
    return min(
        matches,
        key=lambda m: (not is_finished(m), (m / "plan.json").stat().st_mtime if (m / "plan.json").exists() else 0),
        default=None,
    )


def sources_fingerprint(recipe: Recipe) -> str | None:
    """None where the sources are not on this disk."""
    data = recipe.data
    if not data.sources or not all(map(is_available, data.sources)):
        return None
    if recipe.reading != roles.TEXT:
        return Reader(data, documents=recipe.reading == roles.CHATS).fingerprint()
    if holds_token_files(data):
        return fingerprint([digest(file) for file in sorted(Path(data.sources[0].path).glob("*.bin"))])
    return fingerprint([Reader(data, documents=True).fingerprint(), [source.weight for source in data.sources]])
