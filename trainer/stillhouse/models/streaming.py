"""Bringing a frozen model's weights from their files to the device, for as long as each part of it runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn

from stillhouse.engine.host_memory import Trimmer
from stillhouse.engine.process import USABLE
from stillhouse.engine.ranks import host_memory_share
from stillhouse.errors import UserError
from stillhouse.models.frozen import Parts, largest, weights_in
from stillhouse.models.refusing import refusing
from stillhouse.models.stored_weights import Read, Stored

if TYPE_CHECKING:
    from transformers import PreTrainedModel

HOST_SHARE = 0.5  # of free host memory, for weights that a GPU will need again; the rest is for shards
COPIES_ON_THE_HOST = 2  # of the part that is being read: one as it is stored, and one as it is computed in


class Stream:
    """While one part computes, a thread reads the one that followed it the last time."""

    def __init__(self, model: PreTrainedModel, parts: Parts, stored: Stored, device: torch.device) -> None:
        # Ranks on a CPU call it "cpu:0", to which torch would copy each weight.
        device = torch.device("cpu") if device.type == "cpu" else device
        self._model, self._stored, self._device = model, stored, device
        self._wanted = {name: weight.to("meta") for name, weight in model.state_dict().items()}
        self._used = list(weights_in(model, parts.used))
        self._names = {part: list(weights_in(model, [part])) for part in (*parts.used, *parts.unused)}
        self._staying: set[str] = set()
        self._on_host: dict[str, Tensor] = {}
        being_read = COPIES_ON_THE_HOST * largest(model, parts.used)
        self._host_room = HOST_SHARE * host_memory_share() - being_read if device.type != "cpu" else 0
        # A CPU's activations use freed blocks again. Beside a GPU, the host has better uses for them.
        self._trimmer = Trimmer((1 - USABLE) * host_memory_share() if device.type == "cpu" else 0)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[str, Future[dict[str, Tensor]]] = {}
        self._followers: dict[str, str] = {}
        self._last = ""

        large = weights_in(model, [*self._names, *parts.skipped])
        self._put(self._read(name for name in self._wanted if name not in large and name in stored))
        for name, buffer in model.named_buffers():
            if not buffer.is_meta:
                set_module_tensor_to_device(model, name, device, clear_cache=False)
        for part in self._names:
            add_hook_to_module(model.get_submodule(part), _Hook(self, part))
        # A pipeline sends its ids to `model.device`, which is that of the first parameter. This one comes first.
        empty = torch.empty(0, dtype=torch.uint8, device=device)
        model.register_parameter("computes_here", nn.Parameter(empty, requires_grad=False))

    def keep(self, size: float) -> None:
        """From now on, as many of the used weights as fit in so many bytes stay on the device."""
        sizes: dict[Read, int] = {}  # tied weights have the same `Read`
        total = 0
        for name in self._used:
            if self._stored[name] not in sizes and total + self._wanted[name].nbytes <= size:
                sizes[self._stored[name]] = self._wanted[name].nbytes
                total += self._wanted[name].nbytes
        before, self._staying = self._staying, {name for name in self._used if self._stored[name] in sizes}
        if before == self._staying:
            return
        self._ahead.clear()
        self._take_off(before - self._staying)
        torch.cuda.empty_cache()  # a weight that stays would hold on to a large block of the allocator
        placed: dict[Read, Tensor] = {}
        for name in (name for name in self._used if name in self._staying - before):
            self._put({name: placed[self._stored[name]]} if self._stored[name] in placed else self._read([name]))
            placed[self._stored[name]] = self._model.get_parameter(name).data
            self._on_host.pop(name, None)

    def bring(self, part: str) -> None:
        reading = self._ahead.pop(part, None)
        self._put(reading.result() if reading else self._read_passing(part))
        self._followers[self._last], self._last = part, part
        follower = self._followers.get(part)
        self._ahead.clear()
        if follower and self._passing(follower):
            self._ahead[follower] = self._reader.submit(self._read_passing, follower)

    def release(self, part: str) -> None:
        self._take_off(passing := self._passing(part))
        if passing:
            self._trimmer.check()

    def clear_up(self) -> None:
        """Takes off all that does not stay, as after a pass that raised half-way."""
        for part in self._names:
            self.release(part)

    @contextmanager
    def holding(self, parts: list[str]) -> Iterator[None]:
        try:
            for part in parts:
                self._put(self._read_passing(part))
            yield
        finally:
            self.clear_up()

    def _passing(self, part: str) -> list[str]:
        return [name for name in self._names[part] if name not in self._staying]

    def _read_passing(self, part: str) -> dict[str, Tensor]:
        weights = self._read(self._passing(part))
        room = self._host_room - sum(weight.nbytes for weight in list(self._on_host.values()))
        if weights.keys() <= set(self._used) and sum(weight.nbytes for weight in weights.values()) <= room:
            self._on_host |= weights
        return weights

    def _read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self._on_host[name] if name in self._on_host else self._from_file(name) for name in names}

    def _from_file(self, name: str) -> Tensor:
        wanted, origin = self._wanted[name], self._model.name_or_path
        with refusing(f"{origin}: cannot read {name}"):
            weight = self._stored[name]()
        if weight.shape != wanted.shape:
            raise UserError(f"{origin}: {name} is {list(weight.shape)}, and its config needs {list(wanted.shape)}")
        return weight.to(wanted.dtype)

    def _put(self, weights: dict[str, Tensor]) -> None:
        # Accelerate's own hook empties the allocator's cache after each weight, which makes a GPU wait.
        for name, weight in weights.items():
            set_module_tensor_to_device(self._model, name, self._device, weight, clear_cache=False)

    def _take_off(self, names: Iterable[str]) -> None:
        for name in names:
            set_module_tensor_to_device(self._model, name, "meta")


class _Hook(ModelHook):
    def __init__(self, stream: Stream, part: str) -> None:
        self._stream, self._part = stream, part

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._stream.bring(self._part)
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        self._stream.release(self._part)
        return output
