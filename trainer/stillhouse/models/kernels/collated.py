"""Micro-batches as tensors. They are made on the host, so that a forward pass only computes."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

SIZES_IN_AN_OCTAVE = 8  # so padding adds at most an eighth


@dataclass(frozen=True)
class Sizes:
    """A GPU gets few different shapes, which its allocator and a compiler can reuse. On a CPU padding only costs."""

    on_gpu: bool = False
    longest: float = math.inf  # no sequence is padded beyond this
    packed_row: float = math.inf  # nor a packed row beyond this

    def of(self, count: int, most: float = math.inf) -> int:
        step = max(2 ** (count.bit_length() - 1) // SIZES_IN_AN_OCTAVE, 1) if self.on_gpu and count else 1
        return int(min(math.ceil(count / step) * step, max(most, count)))


EXACT = Sizes()


@dataclass(frozen=True)
class Collated:
    def to(self, device: torch.device, non_blocking: bool = True) -> Self:
        return replace(self, **{field.name: moved(getattr(self, field.name), device) for field in fields(self)})


def moved(value: Any, device: torch.device) -> Any:
    """Starts to copy whatever has a `to`, also inside a list or a dict. Examples have none, and stay."""
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    if hasattr(value, "ON_THE_DEVICE"):  # an adapter's `Rows`, whose own `to` goes into exports and does not pin
        return replace(value, **{name: moved(getattr(value, name), device) for name in value.ON_THE_DEVICE})
    if isinstance(value, Tensor) and value.is_cpu and device.type == "cuda":
        value = value.contiguous().pin_memory()  # only a copy from pinned memory leaves the host free
    return value.to(device, non_blocking=True) if hasattr(value, "to") else value


def with_last_repeated(x: Tensor, rows: int) -> Tensor:
    """Padding that is as valid as the rest, so that it can give no NaN."""
    with torch.autocast("cpu", enabled=False):  # fp16 autocast refuses to concatenate bf16 tensors
        return x if len(x) == rows else torch.cat([x, x[-1:].expand(rows - len(x), *x.shape[1:])])


def with_zeros(x: Tensor, *shape: int) -> Tensor:
    """Pads the first dimensions to `shape`."""
    if x.shape[: len(shape)] == shape:
        return x
    padded = x.new_zeros(*shape, *x.shape[len(shape) :])
    padded[tuple(map(slice, x.shape))] = x
    return padded


def unless_identity(index: Tensor, rows: int) -> Tensor | None:
    """An index into so many rows, or None if it would select each of them in order."""
    return None if torch.equal(index, torch.arange(rows)) else index


def select(x: Tensor, index: Tensor | None) -> Tensor:
    """Some rows, or all if `index` is None. It avoids `x[index]`, whose backward pass sorts the index on CUDA."""
    return x if index is None else x.index_select(0, index)
