"""How ranks and jobs share pieces of work: through one file lock for each piece."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from filelock import Timeout

from stillhouse.files import storage

T = TypeVar("T")


def in_turns(folder: Path, names: Sequence[str], make: Callable[[str], T], show: Callable[[int], None]) -> dict[str, T]:
    """Calls `make` for each name under that name's lock. It must pass over a piece that another has made meanwhile.

    A rank takes its own pieces, then helps with any that are free, then waits for those that others hold.
    `show` is told about how many all ranks have made.
    """
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    made: dict[str, T] = {}
    for candidates, timeout in ((names[rank::ranks], 0), (names[::-1], 0), (names, -1)):
        for name in (name for name in candidates if name not in made):
            with suppress(Timeout), storage.lock(folder / name).acquire(timeout):
                made[name] = make(name)
                show(min(len(made) * (ranks if timeout == 0 else 1), len(names)))
    return made
