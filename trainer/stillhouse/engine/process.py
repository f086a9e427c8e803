"""torch's settings for the whole process: threads, determinism and the memory cap."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from stillhouse.engine.ranks import default_threads
from stillhouse.recipe.schema import Train


def count_threads(threads: int | str) -> int:
    return default_threads() if threads == "auto" else int(threads)


@contextmanager
def using_threads(threads: int | str) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count_threads(threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def training_settings(train: Train, device: torch.device) -> Iterator[None]:
    """They end with the block, so that one run does not change the next in the same process."""
    with using_threads(train.threads), ExitStack() as undo:
        if train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.backends.cudnn.benchmark = False
            torch.use_deterministic_algorithms(True)
        if train.max_memory and device.type == "cuda":
            total = torch.cuda.mem_get_info(device)[1]
            undo.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)
            torch.cuda.set_per_process_memory_fraction(min(train.max_memory / total, 1.0), device)
        yield
