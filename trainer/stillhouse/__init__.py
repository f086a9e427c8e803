"""Stillhouse: distil, fine-tune and pretrain small language models on small GPUs."""

from importlib import import_module
from typing import Any

# Imported on first use, so that the command line starts quickly and the monitor loads only torch and numpy.
_HOMES = {
    "Failure": "stillhouse.errors",
    "Pretrain": "stillhouse.tasks.pretrain.task",
    "Sft": "stillhouse.tasks.sft.task",
    "Task": "stillhouse.tasks.base",
    "UserError": "stillhouse.errors",
    "train": "stillhouse.api",
    "TargetCache": "stillhouse.targets.cache",
    "TrainMonitor": "stillhouse.health.monitor",
    "VocabMap": "stillhouse.models.vocab.vocab_map",
    "load_encoder": "stillhouse.tasks.distill_hidden.loading",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stillhouse' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
