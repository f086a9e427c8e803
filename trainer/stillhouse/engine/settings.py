"""The choices that follow from the device and the launch: precision, threads and the back end."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stillhouse.engine import changes, generators
from stillhouse.engine.backend import Backend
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
        native = ranks.gather(native_precision(ranks.device))
        recipe.set("train.precision", min(native, key=("fp32", "fp16", "bf16").index))
    train.threads = use_threads(min(ranks.gather(use_threads(train.threads))))
    if train.deterministic:
        generators.make_deterministic()


def make_backend(module: nn.Module, optimizers: list[Optimizer], recipe: Recipe, ranks: Ranks) -> Backend:
    if not ranks.deepspeed:
        return Backend(module, optimizers, recipe, ranks)
    from stillhouse.engine.zero import ZeroBackend

    return ZeroBackend(module, optimizers, recipe, ranks)
