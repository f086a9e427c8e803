"""Deciding whether a cache matches a recipe, and finding one that does."""

from pathlib import Path
from typing import Any

from stillhouse.corpus import rereading
from stillhouse.corpus.chat.template import read_template
from stillhouse.corpus.held_out import held_out
from stillhouse.corpus.readers.files import is_available
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.text.windows import holds_token_files
from stillhouse.errors import UserError
from stillhouse.models import locate
from stillhouse.recipe import roles
from stillhouse.recipe.data import Data
from stillhouse.recipe.schema import Recipe
from stillhouse.storage import digest, fingerprint
from stillhouse.targets.meta import HIDDEN_KIND, LOGITS_KIND, is_finished, read_meta
from stillhouse.targets.pipeline.parts import local_parts
from stillhouse.targets.reuse import mixed_lengths

CONTENT = {
    "weights": "the teacher's weights",
    "tokenizer": "the teacher's tokenizer",
    "sources": "the content of data.sources",
    "validation": "the content of data.validation",
    "answerer": "the student that answered",
    "pipeline": "the pipeline's class, settings or tokenizers",
}
# These only choose among examples. A cache that differs in nothing else is the start of a grown one.
VIEW_KEYS = (
    "sources",
    "validation",
    "answers",
    "answerer",
    "data.val_size",
    "data.seed",
    "data.split_by",
    "data.date",
    "data.limit",
    "data.negatives",
    "data.probes",
    "data.whole",
)
# A recipe that leaves these open accepts what a cache has.
OPEN_KEYS = ("teacher.precision", "teacher.batch_size", "data.date")
PIPELINE_DECIDES = ("teacher.layers", "teacher.padding", "data.template", "data.max_len")
# When the weights or sources are not on this disk to fingerprint, these recipe keys are compared instead.
NAMED_BY = {"weights": "teacher.name", "sources": "data.sources", "validation": "data.validation"}


def cache_kind(recipe: Recipe) -> str:
    return LOGITS_KIND if recipe.needs_teachers_head else HIDDEN_KIND


def names(recipe: Recipe) -> dict[str, object]:
    spec = recipe.teacher
    teacher = "/".join(filter(None, (spec.name or spec.pipeline, spec.subfolder or spec.component, spec.revision)))
    found: dict[str, object] = {"teacher.name": teacher}
    for key, sources in (("data.sources", recipe.data.sources), ("data.validation", recipe.data.validation)):
        if sources:
            found[key] = [source.model_dump(exclude={"weight"}, exclude_defaults=True) for source in sources]
    return found


def is_complete(recipe: Recipe) -> bool:
    """Whether the recipe says how to make its cache. Otherwise it relies on one that exists."""
    return bool((recipe.teacher.name or recipe.teacher.pipeline) and recipe.data.sources)


def wanted(recipe: Recipe) -> dict[str, Any]:
    """The identity that a cache must have, as far as the recipe and this disk tell. An absent key matches anything."""
    settings = {
        f"{section}.{name}": value
        for section in ("teacher", "data")
        for name, value in roles.cache_settings(getattr(recipe, section), recipe.reading).items()
    }
    if is_complete(recipe):
        settings |= recipe.own_cache_keys()
    else:  # the recipe relies on an existing cache, so only the keys that it sets must match
        settings = {key: value for key, value in settings.items() if recipe.given(key)}
    settings = {key: value for key, value in settings.items() if not (key in OPEN_KEYS and value == "auto")}
    if recipe.teacher.batch_size == 1:
        settings["teacher.batch_size"] = 1
    template = settings.get("data.chat_template")
    if template and "{" not in template and Path(template).expanduser().is_file():
        settings["data.chat_template"] = read_template(Path(template).expanduser())
    spec, parts = recipe.teacher, local_parts(recipe.teacher)
    if spec.pipeline:
        settings = {key: value for key, value in settings.items() if key not in PIPELINE_DECIDES}
        settings["teacher.component"] = spec.component
        if parts:
            spec = parts.model(spec)
            settings["teacher.component"] = spec.subfolder
    model, tokenizer = locate.local_model(spec), locate.local_tokenizer(spec)
    content = {
        "pipeline": parts and parts.fingerprint(),
        "weights": model and locate.weights_fingerprint(model),
        "tokenizer": tokenizer and locate.tokenizer_fingerprint(tokenizer, with_named_templates=True),
        "sources": sources_fingerprint(recipe, recipe.data),
        "validation": sources_fingerprint(recipe, held_out(recipe.data)),
        "answers": recipe.answers and recipe.answers.identity(),
        "answerer": _answering_student(recipe),
    }
    return {"task": cache_kind(recipe)} | settings | {key: mark for key, mark in content.items() if mark}


def _answering_student(recipe: Recipe) -> str | None:
    """Its fingerprint, or its name if it is not on this disk."""
    if recipe.answerer is not recipe.model:
        return None
    model, tokenizer = locate.local_model(recipe.model), locate.local_tokenizer(recipe.model)
    if not (model and tokenizer):
        return recipe.model.name
    return fingerprint(
        [locate.weights_fingerprint(model), locate.tokenizer_fingerprint(tokenizer), recipe.model.quantize]
    )


def differences(recipe: Recipe, want: dict[str, Any], meta: dict[str, Any]) -> dict[str, str]:
    """A line for each key in which a cache differs from the identity that is wanted."""
    have, found = meta["identity"], {}
    if is_complete(recipe):  # newer keys are in an identity only if they were set
        want = want | {key: None for key in have if "." in key and key not in (*want, *OPEN_KEYS)}
    if "pipeline" in meta and not recipe.teacher.name:
        want = {key: value for key, value in want.items() if key not in PIPELINE_DECIDES}
    for key, value in want.items():
        if key == "data.split_by" and key not in have and not recipe.given(key) and not can_be_made(want):
            continue  # without its teacher and sources, a cache cannot be split anew
        if key == "data.date" and key not in have:
            continue  # the teacher's template prints none
        if key == "data.max_len" and not recipe.given(key) and have.get(key) == meta.get("context"):
            continue  # the default shrank to fit the teacher
        if key == "teacher.component" and key in have and recipe.teacher.pipeline and not value:
            continue  # the pipeline is not here to say which is its largest encoder
        if have.get(key) == value:
            continue
        if key in CONTENT:
            found[key] = f"{CONTENT[key]}: not the same"
        else:
            found[key] = f"{key}: {have.get(key)!r} in the cache, {value!r} in the recipe"
    if is_complete(recipe) and "validation" in have and not recipe.data.validation:
        found["validation"] = "data.validation: set in the cache, and not in the recipe"
    if is_complete(recipe) and "answers" in have and not recipe.answers:
        found["answers"] = "answers: set in the cache, and not in the recipe"
    for content, key in NAMED_BY.items():
        theirs, ours = meta["names"].get(key), names(recipe).get(key)
        # A folder that the user named is trusted, but cannot serve a validation set that it never had.
        is_trusted = recipe.teacher.cache and (content in have or not ours)
        if content not in want and not is_trusted and theirs != ours:
            found[content] = f"{key}: {theirs!r} in the cache, {ours!r} in the recipe"
    return found


def find_cache(recipe: Recipe, want: dict[str, Any], even_outdated: bool = False) -> Path | None:
    """The folder of a matching cache, finished or not. Raises if `teacher.cache` names one that cannot grow into it."""
    replaces_outdated = can_be_made(want) and not even_outdated
    if recipe.teacher.cache:
        folder = Path(recipe.teacher.cache)
        meta = read_meta(folder)
        if not meta:
            return None
        found = differences(recipe, want, meta) if "identity" in meta else {}
        if not found and not (replaces_outdated and is_outdated(folder, meta)):
            return folder
        if not (is_complete(recipe) and found.keys() <= set(VIEW_KEYS)):
            raise UserError(
                f"the cache in {folder} does not match the recipe:\n  "
                + "\n  ".join(found.values())
                + "\nChange the recipe, or name another folder in teacher.cache."
            )
    metas = {}
    for folder in sorted(Path(recipe.cache_dir).glob("targets-*")):
        meta = read_meta(folder) or {}
        if "identity" in meta and not (replaces_outdated and is_outdated(folder, meta)):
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
    return min(matches, key=lambda folder: _preference(folder, metas[folder]), default=None)


def can_be_made(want: dict[str, Any]) -> bool:
    """Whether the teacher and the sources are on this disk."""
    return {"weights", "tokenizer", "sources"} <= want.keys()


def is_outdated(folder: Path, meta: dict[str, Any]) -> bool:
    """Whether a cache of an earlier release is known to have wrong targets or misread examples."""
    return "identity" in meta and (mixed_lengths(meta) or rereading.was_read_rightly(folder, meta) is False)


def _preference(folder: Path, meta: dict[str, Any]) -> tuple[bool, bool, float]:
    """Finished caches first, then those split by prompt, then the oldest, so that a run keeps the one that it has."""
    unfinished = not is_finished(folder)
    plan = folder / "plan.json"
    return unfinished, "data.split_by" not in meta["identity"], plan.stat().st_mtime if plan.exists() else 0


def sources_fingerprint(recipe: Recipe, data: Data) -> str | None:
    """A fingerprint of the sources' content, or None if they are not on this disk."""
    if not data.sources or not all(map(is_available, data.sources)):
        return None
    if recipe.reading != roles.TEXT:
        return Reader(data, documents=recipe.reading == roles.CHATS and not recipe.answers).fingerprint()
    if holds_token_files(data):
        source = data.sources[0]
        digests = [digest(file) for file in sorted(Path(source.path).glob("*.bin"))]
        return fingerprint(digests if source.dtype == "auto" else [digests, source.dtype])
    return fingerprint([Reader(data, documents=True).fingerprint(), [source.weight for source in data.sources]])
