"""How ranks and jobs share pieces of work: through one file lock for each piece."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from filelock import Timeout

from stillhouse.files import disks

T = TypeVar("T")
Make = Callable[[str], Callable[[], T]]  # computes a piece, and returns what stores it


def in_turns(folder: Path, names: Sequence[str], make: Make[T], show: Callable[[int], None]) -> dict[str, T]:
    """Makes each piece under its lock. `make` must pass over a piece that another has made meanwhile.

    A rank takes its own pieces, then helps with any that are free, then waits for those that others hold.
    `show` is told about how many all ranks have made.
    """
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    made: dict[str, T] = {}
    for name, piece in _overlapped(folder, list(dict.fromkeys([*names[rank::ranks], *names[::-1]])), make):
        made[name] = piece
        show(min(len(made) * ranks, len(names)))
    for name in (name for name in names if name not in made):
        with disks.lock(folder / name):
            made[name] = make(name)()
        show(len(made))
    return made


def _overlapped(folder: Path, names: Sequence[str], make: Make[T]) -> Iterator[tuple[str, T]]:
    """Those whose locks are free. A thread stores each piece, and lets go of its lock, while the next is computed."""
    storing: dict[str, Future[T]] = {}
    with ThreadPoolExecutor(1) as writer:
        for name in names:
            with suppress(Timeout), ExitStack() as held:
                held.enter_context(disks.lock(folder / name).acquire(0))
                storing[name] = writer.submit(_stored, make(name), held.pop_all())
            yield from ((earlier, storing.pop(earlier).result()) for earlier in list(storing)[:-1])
        yield from ((last, stored.result()) for last, stored in storing.items())


def _stored(store: Callable[[], T], held: ExitStack) -> T:
    with held:
        return store()
