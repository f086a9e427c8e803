"""torch's settings for the whole process: threads, determinism and the memory cap."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from stillhouse.engine import determinism
from stillhouse.engine.ranks import default_threads, host_memory_share
from stillhouse.recipe.schema import Train

USABLE = 0.9  # of a device's free memory; the rest is for the allocator's fragments and the kernels' workspaces
_caps: dict[torch.device, int] = {}  # bytes


def count_threads(threads: int | str) -> int:
    return default_threads() if threads == "auto" else int(threads)


@contextmanager
def _using_threads(threads: int | str) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count_threads(threads))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def settings(train: Train, device: torch.device) -> Iterator[None]:
    """Surrounds all of a command's work. They end with it, so that one run does not change the next."""
    kernels = determinism.setting(train.deterministic, device)
    with _using_threads(train.threads), kernels, _capped(device, train.max_memory):
        yield


@contextmanager
def _capped(device: torch.device, limit: int | None) -> Iterator[None]:
    """Under Windows and WSL, the driver would spill into host memory and crawl. At torch's own cap, torch raises."""
    with ExitStack() as undo:
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            _caps[device] = min(free + torch.cuda.memory_reserved(device), limit or total)
            undo.callback(_caps.pop, device, None)
            undo.callback(torch.cuda.set_per_process_memory_fraction, 1.0, device)
            torch.cuda.set_per_process_memory_fraction(min(_caps[device] / total, 1.0), device)
        yield


def free_memory(device: torch.device) -> float:
    if device.type != "cuda":
        return host_memory_share()
    under_the_cap = _caps.get(device, math.inf) - torch.cuda.memory_allocated(device)
    return min(torch.cuda.mem_get_info(device)[0], under_the_cap)
