"""How much host memory a process may have.

psutil gives the machine's. In a container or a Slurm job, Linux kills the process at its cgroup's limit instead.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

OWN_GROUPS, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
V1, V2 = "memory", ""  # how each version of cgroups names its controller
LIMIT_FILES = {V1: "memory.limit_in_bytes", V2: "memory.max"}
HELD = {V1: ("total_rss", "total_shmem"), V2: ("anon", "shmem")}  # cached files give way, so they count as free


class HostMemory(NamedTuple):
    total: int
    free: int


def measure() -> HostMemory:
    machine = psutil.virtual_memory()
    limits = [HostMemory(machine.total, machine.available), *_group_limits()]
    return HostMemory(min(limit.total for limit in limits), min(limit.free for limit in limits))


def _group_limits() -> Iterator[HostMemory]:
    """Of the process's group and of each above it, since Slurm limits a job and runs its tasks in groups below."""
    for line in OWN_GROUPS.read_text("utf-8").splitlines() if OWN_GROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in LIMIT_FILES:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = MOUNT / controller / group
            with suppress(OSError, ValueError):  # a container sees only some groups, and no limit reads "max"
                limit = int((folder / LIMIT_FILES[controller]).read_text("utf-8"))
                yield HostMemory(limit, max(limit - _held(folder, controller), 0))


def _held(folder: Path, controller: str) -> int:
    rows = dict(map(str.split, (folder / "memory.stat").read_text("utf-8").splitlines()))
    return sum(int(rows.get(name, 0)) for name in HELD[controller])
