"""The job's ranks: this process's device, and the collectives that we use."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from stillhouse import console
from stillhouse.engine import cards, host_limits
from stillhouse.engine.launching import require_deepspeed
from stillhouse.errors import Failure, UserError, first_line, is_write_error
from stillhouse.files import storage

T = TypeVar("T")
# Long enough for one rank to generate probes or export while the others wait. Longer stages wait on file locks.
TIMEOUT = timedelta(hours=2)


def _flag(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")


class Ranks:
    def __init__(self) -> None:
        if _flag("ACCELERATE_USE_FSDP") or _flag("ACCELERATE_USE_MEGATRON_LM"):
            raise UserError(
                "the accelerate config asks for FSDP or Megatron-LM, which we do not support; "
                "use accelerate_configs/zero2_offload.yaml"
            )
        self.deepspeed = _flag("ACCELERATE_USE_DEEPSPEED")
        if self.deepspeed and _flag("ACCELERATE_USE_CPU"):
            raise UserError("`use_cpu: true` turns DeepSpeed off; set it to false in the accelerate config")
        if not _flag("ACCELERATE_USE_CPU"):
            cards.require_usable()
        has_gpu = torch.cuda.is_available() and not _flag("ACCELERATE_USE_CPU")
        self.cpu = not has_gpu and not self.deepspeed
        if self.deepspeed:
            require_deepspeed()
            import deepspeed.ops

            deepspeed.ops.__compatible_ops__ = {}  # or it compiles a shared-memory op, which takes minutes and g++
        # Without a named back end, each DeepSpeed rank on a CPU believes that it is the only one.
        backend = {"backend": "gloo"} if self.deepspeed and not has_gpu else {}
        state = PartialState(self.cpu, timeout=TIMEOUT, **backend)
        self.rank: int = state.process_index
        self.size: int = state.num_processes
        self.device: torch.device = state.device
        if self.device == torch.device("cuda"):  # some of torch's functions need the index
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.main = self.rank == 0
        self.on_one_machine = int(os.environ.get("LOCAL_WORLD_SIZE", self.size)) == self.size
        if self.size != int(os.environ.get("WORLD_SIZE", 1)):
            raise UserError(
                f"the launcher started {os.environ['WORLD_SIZE']} ranks, but only {self.size} met; "
                "start from a file in accelerate_configs/"
            )

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, [ranks, ...], on the device that it came from."""
        if self.size == 1:
            return tensor[None]
        parts = [torch.empty_like(tensor, device=self.device) for _ in range(self.size)]
        dist.all_gather(parts, tensor.to(self.device))  # NCCL refuses CPU tensors
        return torch.stack(parts).to(tensor.device)

    def copy_from_main(self, tensor: Tensor) -> None:
        if self.size > 1:
            shared = tensor.data.to(self.device)
            dist.broadcast(shared, 0)
            tensor.data.copy_(shared)

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """A barrier at which a failure on any rank becomes a failure on all. A bug keeps its traceback."""
        failure = bug = None
        try:
            yield
        except Failure as error:
            failure = error
        except Exception as error:
            bug = None if is_write_error(error) else error
            where = f" on rank {self.rank}" if self.size > 1 else ""
            failure = Failure(f"{doing} failed{where}: {first_line(error)}")
        for failed in filter(None, self.gather(failure)):
            if bug:
                raise bug
            raise failed

    def check_shared(self, folder: Path) -> None:
        """On several machines, refuses a folder that not all of them see."""
        if self.on_one_machine:
            return
        mark = folder / f".shared-{self.gather(uuid.uuid4().hex)[0]}.tmp"
        with self.together(f"writing to {folder}"):
            if self.main:
                folder.mkdir(parents=True, exist_ok=True)
                mark.touch()
        seen = self.gather(mark.name in os.listdir(folder) if folder.is_dir() else False)
        if self.main:
            storage.remove_private(mark)
        if not all(seen):
            raise UserError(
                f"rank {seen.index(False)} does not see rank 0's {folder}; "
                "put it on a file system that all machines share"
            )


def host_memory_share() -> float:
    """This rank's part of the host's free memory."""
    return host_limits.measure().free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def default_threads() -> int:
    """The user's OMP_NUM_THREADS, or this rank's share of the cores. The launchers' own default is a single thread."""
    if threads := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]:
        try:
            launcher = psutil.Process(os.getppid())
            command = " ".join(launcher.cmdline())
            chosen = "OMP_NUM_THREADS" in launcher.environ() or "--num_cpu_threads_per_process" in command
        except psutil.Error:
            chosen = True
        if chosen or not console.under_launcher():
            return int(threads)
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(usable, max(psutil.cpu_count(logical=False) or usable, 2))
    return max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
