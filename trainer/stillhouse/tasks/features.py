"""Caching a frozen student's features, so that further runs pay only for the adapter."""

from pathlib import Path
from typing import Any

from stillhouse import console, storage
from stillhouse import recipe as schema
from stillhouse.engine.meters import release_memory
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.models import locate
from stillhouse.targets.cache import TargetCache
from stillhouse.targets.meta import is_finished
from stillhouse.targets.teacher import Teacher
from stillhouse.targets.writer import Order, write_cache

DISK_SHARE = 0.5  # of what is free; the checkpoints need room too


def can_cache_features(recipe: schema.Recipe) -> bool:
    """Refuses a recipe that asks for it in vain."""
    possible = bool(recipe.model.name) and not recipe.trains_student
    if recipe.adapter.cache_features is True and not possible:
        raise UserError("adapter.cache_features needs a frozen, pretrained student; remove it")
    return possible


def open_features(
    recipe: schema.Recipe, cache: TargetCache, config: Any, weights: str | None, ranks: Ranks
) -> TargetCache | None:
    """Settles `adapter.cache_features`.

    The features are a cache like the teacher's, with the examples in the same order.
    """
    settings, precision = recipe.adapter, recipe.train.precision
    if not can_cache_features(recipe):
        settings.cache_features = False
    identity = {
        "task": "features",
        "cache": cache.meta["fingerprint"],
        "weights": weights,
        "teacher.layers": settings.layers,
        "teacher.precision": precision,
    }
    folder = Path(recipe.cache_dir) / f"features-{storage.fingerprint(identity)}"
    spec = schema.Teacher(
        name=recipe.model.name, layers=settings.layers, trust_remote_code=recipe.model.trust_remote_code
    )
    order = Order(
        cache.corpus(),
        {"fingerprint": storage.fingerprint(identity), "identity": identity},
        lambda: Teacher(locate.fetch_model(recipe.model), spec, precision, ranks.device, weights=weights),
        config.get_text_config().hidden_size * len(settings.layers),
        "bf16",
        label="student",
    )
    if settings.cache_features == "auto":
        settings.cache_features = ranks.gather(
            folder.exists() or order.bytes_needed() < DISK_SHARE * storage.free_bytes(folder)
        )[0]
        if not settings.cache_features:
            console.say(
                f"The student runs in every step: its features would take {console.size(order.bytes_needed())} of disk"
            )
    if not settings.cache_features:
        return None
    if not is_finished(folder):
        write_cache(folder, order)
        release_memory()
    return TargetCache(folder)
