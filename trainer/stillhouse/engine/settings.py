"""Settling the `auto` choices that depend on the device."""

from typing import Any

import torch

from stillhouse.engine import changes, generators
from stillhouse.engine.checkpoints import Checkpoint
from stillhouse.engine.precision import native_precision
from stillhouse.engine.ranks import Ranks, default_threads
from stillhouse.recipe import Recipe


def use_threads(threads: int | str) -> int:
    count = default_threads() if threads == "auto" else int(threads)
    torch.set_num_threads(count)
    return count


def settle_device(recipe: Recipe, ranks: Ranks, hardware: dict[str, Any], checkpoint: Checkpoint | None) -> None:
    """On a checkpoint's hardware its choices hold. On mixed cards, the oldest decides the precision."""
    train = recipe.train
    if checkpoint:
        changes.reuse_choices(recipe, checkpoint, hardware)
    if train.precision == "auto":
        recipe.set(
            "train.precision", min(ranks.gather(native_precision(ranks.device)), key=("fp32", "fp16", "bf16").index)
        )
    train.threads = use_threads(min(ranks.gather(use_threads(train.threads))))
    if train.deterministic:
        generators.make_deterministic()
