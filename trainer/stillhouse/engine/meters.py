"""Time and memory on a rank's device."""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import psutil
import torch

from stillhouse.engine import host_memory
from stillhouse.errors import Failure

T = TypeVar("T")
# The host's allocator, cuBLAS and CUDA itself each say it in a plain RuntimeError.
OUT_OF_MEMORY = (
    "can't allocate memory",
    "not enough memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDA error: out of memory",
)


class Stopwatch:
    """Adds up stretches of work. On a GPU it records events, so that only reading it waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._spans: list[tuple[Any, Any]] = []

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @contextmanager
    def running(self) -> Iterator[None]:
        start = self._now()
        yield
        self._spans.append((start, self._now()))

    def milliseconds(self) -> float:
        if not self._cuda:
            return 1000 * sum(end - start for start, end in self._spans)
        if self._spans and not (last := self._spans[-1][1]).query():
            last.synchronize()
        return sum(start.elapsed_time(end) for start, end in self._spans)


def reset_peak_memory(device: torch.device) -> None:
    """Forgets the teacher's, where that is possible."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_memory(device: torch.device) -> int:
    """Bytes: of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if peak := getattr(psutil.Process().memory_info(), "peak_wset", None):  # psutil has it only on Windows
        return peak
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in OUT_OF_MEMORY)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    host_memory.trim()


@contextmanager
def collecting_quickly() -> Iterator[None]:
    """For many short runs. Each ends by collecting garbage, which mostly goes through the libraries' own objects."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def giving_memory_back(work: Callable[[], T]) -> T:
    """Also after an interrupt or a known failure. A notebook keeps their traceback, and with it every tensor."""
    try:
        return work()
    except (KeyboardInterrupt, Failure) as error:
        if not os.environ.get("STILLHOUSE_DEBUG"):
            error.__traceback__ = error.__context__ = error.__cause__ = None
        raise
    finally:
        release_memory()


def unless_out_of_memory(work: Callable[[], T], clear_up: Callable[[], None] = lambda: None) -> T | None:
    """None if `work` runs out of memory. What it had taken is then free again, so the caller can try with less."""
    try:
        return work()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    # Out here, the exception has let go of the failed pass's tensors.
    clear_up()
    release_memory()
    return None


def in_halves(work: Callable[[list[Any]], list[T]], batch: list[Any], on_one: str) -> list[T]:
    """`work` on the batch, which is halved for as long as it runs out of memory.

    `on_one` is what the user is told if a single item does not fit.
    """
    if (found := unless_out_of_memory(partial(work, batch))) is not None:
        return found
    if len(batch) == 1:
        raise Failure(on_one)
    middle = len(batch) // 2
    return in_halves(work, batch[:middle], on_one) + in_halves(work, batch[middle:], on_one)
