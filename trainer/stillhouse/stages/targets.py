"""The second stage: tokens to the teacher's targets."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from stillhouse import storage
from stillhouse.engine.meters import release_memory
from stillhouse.engine.precision import native_precision
from stillhouse.errors import UserError
from stillhouse.models import loading, locate, tower
from stillhouse.recipe.roles import PROMPTS
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.tokens import Tokens, check_ids, config_of, open_tokenizer
from stillhouse.targets import identity
from stillhouse.targets.cache import VERSION, TargetCache
from stillhouse.targets.meta import is_finished, read_meta
from stillhouse.targets.teacher import Teacher
from stillhouse.targets.writer import CacheJob, write_cache

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def finished_cache(recipe: Recipe) -> Path | None:
    """The folder of a whole cache that matches the recipe, ours or a `.pt` one."""
    folder = identity.find_cache(recipe, identity.wanted(recipe))
    return folder if folder and (is_finished(folder) or "identity" not in (read_meta(folder) or {})) else None


def find_targets(recipe: Recipe) -> TargetCache | None:
    """The recipe's cache, or None if the teacher has yet to run."""
    folder = finished_cache(recipe)
    if not folder and recipe.teacher.name and recipe.data.sources:
        return None
    cache = TargetCache(folder or recipe.teacher.cache or "")  # it says what is wrong with one that is not whole
    if cache.meta["identity"]["task"] != identity.cache_kind(recipe):
        raise UserError(f"{cache.folder} has no output head, so it serves only task: distill_hidden")
    return cache


def as_cached(recipe: Recipe, cache: TargetCache) -> Recipe:
    """The recipe with the settings that the cache was made with, where it left them open."""
    settings = {key: value for key, value in cache.meta["identity"].items() if "." in key}
    if recipe.reading == PROMPTS:
        settings["data.max_len"] = cache.meta["prompts"]["max_len"]
    return recipe.updated(settings)


def teacher_width(recipe: Recipe, config: PreTrainedConfig) -> int:
    return config.get_text_config().hidden_size * len(recipe.teacher.layers)


def write_targets(tokens: Tokens, device: torch.device) -> TargetCache:
    """Runs the teacher over whatever the cache still lacks."""
    recipe = tokens.recipe
    spec, config = recipe.teacher, config_of(recipe.teacher)
    tower.check_layers(spec.layers, config, "teacher.layers")
    check_ids(tokens.corpus, config, "the teacher")
    weights = locate.fetch_model(spec)

    wanted = identity.wanted(recipe)
    _require_same_inputs(tokens)
    folder = identity.find_cache(recipe, wanted)
    begun = read_meta(folder) if folder else None
    settings = begun["identity"] if begun else {"teacher.precision": native_precision(device)} | wanted
    mark = storage.fingerprint([VERSION, settings])
    folder = folder or Path(spec.cache or Path(recipe.cache_dir) / f"targets-{mark}")
    header = {
        "fingerprint": begun["fingerprint"] if begun else mark,
        "identity": settings,
        "names": identity.names(recipe),
        "prompts": {"template": recipe.data.template, "max_len": recipe.data.max_len, "padding": spec.padding},
        "context": loading.context_length(config),
    }

    def load() -> Teacher:
        precision = settings["teacher.precision"]
        return Teacher(weights, spec, precision, device, recipe.needs_teachers_head, settings["weights"])

    width = teacher_width(recipe, config)
    write_cache(folder, CacheJob(tokens.corpus, header, load, width, spec.storage, spec.shard_size, tokens.tokenizer))
    release_memory()
    return TargetCache(folder)


def _require_same_inputs(tokens: Tokens) -> None:
    """The cache's fingerprint is taken from the files as they are now, so they must be the ones that were tokenised."""
    if not tokens.reader:
        return
    tokens.reader.require_unchanged()
    if open_tokenizer(tokens.recipe, tokens.recipe.teacher)[1] != tokens.tokenizer_mark:
        raise UserError("the teacher's tokenizer changed while it was being read; run the command again")
