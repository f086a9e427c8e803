"""The second stage: tokens to the teacher's targets."""

from functools import cache
from pathlib import Path
from typing import Any

import torch

from stillhouse import console
from stillhouse.corpus import bundled_prompts
from stillhouse.corpus.held_out import HeldOut, refuse_ignored_splits
from stillhouse.corpus.readers.files import is_available
from stillhouse.engine.meters import release_memory
from stillhouse.engine.precision import native_precision
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.migrations import records
from stillhouse.migrations.first_caches import mixed_lengths
from stillhouse.models import locate, tower
from stillhouse.recipe import roles
from stillhouse.recipe.loading import with_stored
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.begun import AFRESH, Begun
from stillhouse.stages.first_model import check_ids, first_reader, open_tokenizer
from stillhouse.stages.prompts import with_the_pipelines_length
from stillhouse.stages.tokenised import Tokens
from stillhouse.targets import identity, pt, sampling
from stillhouse.targets.cache import TargetCache
from stillhouse.targets.finding import Search
from stillhouse.targets.identity import Identity
from stillhouse.targets.job import CacheJob
from stillhouse.targets.meta import META, is_finished
from stillhouse.targets.reuse import OtherCache, same_targets
from stillhouse.targets.self_check import gives_stored_targets
from stillhouse.targets.teacher import Teacher
from stillhouse.targets.writer import write_cache

NAMING = 1  # goes into a cache's fingerprint, which checkpoints hold, so it stays the same when the format changes


def find_targets(recipe: Recipe, begun: Begun = AFRESH) -> TargetCache | None:
    """The recipe's whole cache, ours or a `.pt` one, or None if the teacher has yet to run."""
    refuse_ignored_splits(recipe.data)
    named, search = recipe.teacher.cache, Search(recipe, begun.data)
    folder = Path(named) if named and pt.holds_one(Path(named)) else search.find()
    if identity.is_complete(recipe) and not (folder and (pt.holds_one(folder) or is_finished(folder))):
        _require_sources(search)
        return None
    cache = TargetCache(folder or named or "")  # it says what is wrong with one that is not whole
    _require_served(recipe, cache)
    if mixed_lengths(cache.meta):
        console.warn(
            f"in {cache.folder}, long examples may have changed the targets of short ones in their batches; "
            "run `cache` where the teacher and the sources are"
        )
    train = cache.corpus(with_targets=False).splits["train"]
    if "pipeline" in cache.meta and not search.recheck.agrees(cache.meta["pipeline"], train):
        raise UserError(
            f"with the installed diffusers, the pipeline does not read prompts as it did when {cache.folder} was made. "
            "Install the version that made it; or run `cache` where the teacher and the sources are, and train anew"
        )
    return cache


def _require_sources(search: Search) -> None:
    data = search.recipe.data
    for source in (source for source in (*data.sources, *data.validation) if not is_available(source)):
        if reason := search.nearest_with(source):
            raise UserError(f"{source.path} does not exist, so a cache must stand in for it.{reason}")


def _require_served(recipe: Recipe, cache: TargetCache) -> None:
    if cache.meta["identity"]["task"] != identity.cache_kind(recipe):
        raise UserError(f"{cache.folder} has no output head, so it serves only task: distill_hidden")
    fixed = cache.meta["identity"].get("distill.temperature")
    if fixed and recipe.given("distill.temperature") and recipe.flat()["distill.temperature"] != fixed:
        raise UserError(
            f"{cache.folder} holds samples that were drawn at distill.temperature={fixed:g}; "
            "use that, or cache again where the teacher and the sources are"
        )
    if cache.is_pt and recipe.data.validation:
        raise UserError(f"{cache.folder} is a .pt cache, which has its own validation set; remove data.validation")


def as_cached(recipe: Recipe, cache: TargetCache) -> Recipe:
    """The recipe with the settings that the cache was made with. Only the keys that shape a cache are taken."""
    unstated = {key: value for key, value in identity.UNSTATED.items() if not recipe.given(key)}
    stored = {key: unstated[key] for key in ("data.split_by", *identity.FOUND_OUT) if key in unstated}
    stored |= cache.meta["identity"]
    if recipe.data_kind == roles.PROMPTS:
        stored["data.max_len"] = cache.meta["prompts"]["max_len"]
    settings = {key: stored[key] for key in _describing_keys(recipe) if key in stored}
    if "pipeline" in cache.meta:
        recipe = with_the_pipelines_length(recipe, settings["data.max_len"])
    return with_stored(recipe, settings, str(cache.folder / META))


def _describing_keys(recipe: Recipe) -> list[str]:
    own = [key for key, _ in roles.fields(type(recipe)) if key.count(".") == 1 and roles.role_of(recipe, key).shapes]
    sections = {"teacher", "data", *(key.partition(".")[0] for key in recipe.own_cache_keys())}
    return [*(key for key in own if key.partition(".")[0] in sections), "teacher.batch_size", "teacher.component"]


def write_targets(tokens: Tokens, device: torch.device, begun: Begun = AFRESH) -> TargetCache:
    """Runs the teacher over whatever the cache still lacks."""
    recipe, teacher = tokens.recipe, tokens.teacher
    assert teacher
    spec = teacher.spec
    tower.check_layers(spec.layers, teacher.config, "teacher.layers")
    check_ids(tokens.corpus, teacher.config, "the teacher")
    if spec.storage == "sampled":
        sampling.require_small_ids(teacher.vocabulary)
    weights = locate.fetch_model(spec)

    search = Search(recipe, begun.data)
    found = search.find()
    _require_same_inputs(tokens)
    settings = search.metas[found]["identity"] if found else search.wanted.fingerprinted() | teacher.identity()
    if tokens.corpus.has_bundled_prompts and not found:
        settings["bundled"] = bundled_prompts.fingerprint()
    others = same_targets(search.metas, settings)
    unproven = [] if others or found else _unproven_caches(search, settings)
    precisions = (other.meta["identity"]["teacher.precision"] for other in (*others, *unproven))
    settings = {"teacher.precision": next(precisions, native_precision(device))} | settings

    @cache
    def load() -> Teacher:
        loaded = teacher.load(weights, settings["teacher.precision"], device, settings["weights"])
        if Identity.of_recipe(recipe).content("additions") != search.wanted.content("additions"):
            raise UserError(f"the model in {weights} changed while this job ran; run the command again")
        return loaded

    others += [other for other in unproven if gives_stored_targets(load(), TargetCache(other.folder))]
    fingerprint = search.metas[found]["fingerprint"] if found else _new_fingerprint(search, settings)
    folder = found or _new_folder(search, fingerprint)
    prompts = {"template": recipe.data.template, "max_len": recipe.data.max_len, "padding": spec.padding}
    header = {
        "fingerprint": fingerprint,
        "identity": settings,
        "inputs": search.wanted.recorded(),
        "reading": records.READERS_VERSION,
        "prompts": prompts | tokens.prompts,
        "corpus": tokens.corpus.fingerprint,
        **teacher.header(),
    }
    elsewhere = [other for other in others if other.folder != folder]
    job = CacheJob(
        tokens.corpus, header, load, elsewhere, teacher.width, spec.storage, spec.shard_size, tokens.tokenizer
    )
    if spec.storage == "sampled":
        job.corpus = sampling.with_draws(job.corpus, all_scored=isinstance(recipe.data, HeldOut))
        job.sampling = sampling.Sampling(recipe.flat()["distill.temperature"])
    else:
        job.with_head = recipe.needs_teachers_head
    write_cache(folder, job)
    load.cache_clear()
    release_memory()
    return TargetCache(folder)


def _unproven_caches(search: Search, settings: dict[str, Any]) -> list[OtherCache]:
    """Finished caches of these weights which do not say whether they were made with this adapter or code."""
    folders = [folder for folder, meta in search.metas.items() if search.may_be_of_another_teacher(meta)]
    return same_targets(filter(is_finished, folders), settings | {"additions": None})


def _new_fingerprint(search: Search, settings: dict[str, Any]) -> str:
    def is_taken(fingerprint: str) -> bool:
        metas = search.metas.items()
        return any(meta["fingerprint"] == fingerprint and search.is_outdated(folder, meta) for folder, meta in metas)

    return storage.free_fingerprint(storage.fingerprint([NAMING, settings]), is_taken, search.own)


def _new_folder(search: Search, fingerprint: str) -> Path:
    """A named cache never changes, so a grown one goes to cache_dir."""
    named = search.recipe.teacher.cache
    return (
        Path(named)
        if named and Path(named) not in search.metas
        else Path(search.recipe.cache_dir, f"targets-{fingerprint}")
    )


def _require_same_inputs(tokens: Tokens) -> None:
    """The cache's fingerprint is taken from the files as they are now, so they must be the ones that were tokenised."""
    if not tokens.reader:
        return
    tokens.reader.require_unchanged()
    if open_tokenizer(tokens.recipe, first_reader(tokens.recipe))[1] != tokens.tokenizer_fingerprint:
        raise UserError("the teacher's tokenizer changed while it was being read; run the command again")
