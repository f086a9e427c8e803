"""The second stage: tokens to teacher targets."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from stillhouse import storage
from stillhouse.engine.meters import release_memory
from stillhouse.engine.precision import native_precision
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.settings import use_threads
from stillhouse.errors import UserError
from stillhouse.models import loading, locate, tower
from stillhouse.recipe import Recipe
from stillhouse.targets import identity
from stillhouse.targets.cache import VERSION, TargetCache
from stillhouse.targets.meta import is_finished, read_meta
from stillhouse.targets.teacher import Teacher
from stillhouse.targets.writer import Order, write_cache
from stillhouse.tasks.tokens import Tokens, check_ids, config_of, prepare_tokens


def finished_cache(recipe: Recipe) -> Path | None:
    """The folder of a whole cache that matches the recipe, ours or a `.pt` one."""
    folder = identity.find_cache(recipe, identity.wanted(recipe))
    return folder if folder and (is_finished(folder) or "identity" not in (read_meta(folder) or {})) else None


def teacher_must_run(recipe: Recipe) -> bool:
    return recipe.distils and not finished_cache(recipe)


def open_targets(recipe: Recipe, device: torch.device, check: Callable[[Tokens], object] | None = None) -> TargetCache:
    """The recipe's cache, completed first if need be.

    `check` may refuse the tokens before the teacher spends hours on them.
    """
    folder = finished_cache(recipe)
    if not folder and recipe.teacher.name and recipe.data.sources:
        before = identity.wanted(recipe)
        tokens = prepare_tokens(recipe)
        if check:
            check(tokens)
            release_memory()
        folder = _write(recipe, tokens, device, before)
        release_memory()
    cache = TargetCache(folder or recipe.teacher.cache or "")
    if cache.meta["identity"]["task"] != recipe.task:
        raise UserError(f"{cache.folder} has no output head, so it serves only task: distill_hidden")
    for key, value in cache.meta["identity"].items():
        if "." in key:
            recipe.set(key, value)
    if recipe.task == "distill_hidden":
        recipe.data.max_len = cache.meta["prompts"]["max_len"]
    return cache


def cache_targets(recipe: Recipe, pt_folder: Path | None) -> Path:
    """The `cache` command."""
    if not recipe.distils:
        raise UserError(f"task: {recipe.task} has no teacher to cache; `prepare` tokenises its data")
    if pt_folder:
        storage.require_empty(pt_folder, "--to-pt")
    ranks = Ranks()
    use_threads(recipe.train.threads)
    ranks.check_shared(Path(recipe.teacher.cache or recipe.cache_dir))
    cache = open_targets(recipe, ranks.device)
    if pt_folder and ranks.main:
        cache.to_pt(pt_folder)
    return pt_folder or cache.folder


def teacher_width(recipe: Recipe, config: Any) -> int:
    return config.get_text_config().hidden_size * len(recipe.teacher.layers)


def _write(recipe: Recipe, tokens: Tokens, device: torch.device, before: dict[str, Any]) -> Path:
    """`before` is what the recipe wanted before the tokens were made."""
    spec, config = recipe.teacher, config_of(recipe.teacher)
    tower.check_layers(spec.layers, config, "teacher.layers")
    check_ids(tokens.corpus, config, "the teacher")
    weights = locate.fetch_model(spec)

    want = identity.wanted(recipe)
    for key in ("sources", "tokenizer"):
        if key in before and before[key] != want.get(key):
            raise UserError(f"{identity.CONTENT[key]} changed while it was being read; run the command again")
    folder = identity.find_cache(recipe, want)
    begun = read_meta(folder) if folder else None
    settled = begun["identity"] if begun else {"teacher.precision": native_precision(device)} | want
    mark = storage.fingerprint([VERSION, settled])
    folder = folder or Path(spec.cache or Path(recipe.cache_dir) / f"targets-{mark}")
    header = {
        "fingerprint": begun["fingerprint"] if begun else mark,
        "identity": settled,
        "names": identity.names(recipe),
        "prompts": {"template": recipe.data.template, "max_len": recipe.data.max_len, "padding": spec.padding},
        "context": loading.context_length(config),
    }

    def load() -> Teacher:
        logits = recipe.task == "distill_logits"
        return Teacher(weights, spec, settled["teacher.precision"], device, logits, settled["weights"])

    write_cache(
        folder,
        Order(
            tokens.corpus, header, load, teacher_width(recipe, config), spec.storage, spec.shard_size, tokens.tokenizer
        ),
    )
    return folder
