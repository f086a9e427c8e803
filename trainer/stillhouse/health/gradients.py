"""Gradient statistics, built from sums that add up across tensors and ranks."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

DEAD_BELOW = 1e-8
# The columns of a table: the sums of g, |g| and g², the number of values with |g| < DEAD_BELOW, and the number of all.
SUM, MAGNITUDE, SQUARES, DEAD, COUNT = range(5)
METRICS = ("grad_norm", "grad_mean", "grad_std", "grad_dead_pct")
CPU_CHUNK, GPU_CHUNK = 2**20, 2**23  # a CPU's chunk stays in its cache through all four sums


class GradientSums:
    """Adds up gradients by layer. Only `first_non_finite` waits for the device.

    Each GPU operation has a launch cost, so consecutive gradients of a layer are joined into one chunk and summed.
    """

    def __init__(self, layers: int, scale: float = 1.0) -> None:
        """The gradients that are added have been multiplied by `scale`, which `table` divides out."""
        self._layers, self._scale = layers, scale
        self._waiting: list[Tensor] = []
        self._layer = 0  # of the waiting gradients
        self._sums: list[Tensor] = []  # SUM, MAGNITUDE, SQUARES and DEAD of each chunk
        self._chunks: list[tuple[int, int]] = []  # each chunk's layer and size

    def add(self, layer: int, gradient: Tensor) -> None:
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        if self._waiting and not self._joins(layer, gradient):
            self.flush()
        self._layer = layer
        self._waiting.append(gradient)
        if gradient.numel() >= _chunk_size(gradient):
            self.flush()

    def _joins(self, layer: int, gradient: Tensor) -> bool:
        size = gradient.numel() + sum(waiting.numel() for waiting in self._waiting)
        return layer == self._layer and gradient.device == self._waiting[0].device and size <= _chunk_size(gradient)

    @torch.no_grad()
    def flush(self) -> None:
        """Sums the gradients that are waiting, and lets go of them."""
        parts = [gradient.reshape(-1) for gradient in self._waiting]
        self._waiting = []
        if not parts:
            return
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        for chunk in joined.split(_chunk_size(joined)):
            chunk = chunk.float()
            size = chunk.abs()
            self._sums += [chunk.sum(), size.sum(), chunk.dot(chunk), size.lt_(DEAD_BELOW * self._scale).sum()]
            self._chunks.append((self._layer, len(chunk)))

    def _by_chunk(self) -> Tensor:
        """[chunks, 4], in float64."""
        self.flush()
        if not self._sums:
            return torch.zeros(0, COUNT, dtype=torch.float64)
        device = self._sums[0].device
        return torch.stack([part.to(device) for part in self._sums]).double().view(-1, COUNT)

    def table(self) -> Tensor:
        """[layers, 5], in float64 on the gradients' device: the unscaled SUM, MAGNITUDE, SQUARES, DEAD and COUNT."""
        sums = self._by_chunk()
        sums[:, :DEAD] /= self._scale
        sums[:, SQUARES] /= self._scale
        chunks = torch.tensor(self._chunks, dtype=torch.long).view(-1, 2).to(sums.device, non_blocking=True)
        layers, sizes = chunks.unbind(1)
        return sums.new_zeros(self._layers, COUNT + 1).index_add_(0, layers, torch.column_stack([sums, sizes]))

    def first_non_finite(self) -> int | None:
        """The first layer that was added with NaN or inf."""
        finite = self._by_chunk().isfinite().all(1).tolist()
        return next((layer for (layer, _), sound in zip(self._chunks, finite, strict=True) if not sound), None)


def _chunk_size(gradient: Tensor) -> int:
    return CPU_CHUNK if gradient.is_cpu else GPU_CHUNK


def metrics(table: Tensor) -> dict[str, float]:
    """The norm, mean absolute value, standard deviation and dead percentage of the gradient in a [layers, 5] table."""
    total, magnitude, squares, dead, count = table.sum(0).tolist()
    mean = total / count
    deviation = math.sqrt(max(squares / count - mean * mean, 0.0))
    return dict(zip(METRICS, (math.sqrt(squares), magnitude / count, deviation, 100 * dead / count), strict=True))


def layer_of(name: str) -> str:
    """The numbered block that a parameter belongs to, or else its module."""
    block = re.match(r".*?\.\d+(?=\.)", name)
    if block:
        return block.group()
    return name.rpartition(".")[0] or name


class Layers:
    """Groups parameters into layers. `of_parameter[i]` is the index in `names` of parameter i's layer."""

    def __init__(self, parameter_names: Sequence[str]) -> None:
        own = [layer_of(name) for name in parameter_names]
        self.names = list(dict.fromkeys(own))
        self.of_parameter = [self.names.index(name) for name in own]

    def __len__(self) -> int:
        return len(self.names)


class OwnGradient:
    """Statistics of the gradient from this rank's own data, collected by hooks before it is reduced across ranks."""

    def __init__(self, parameters: Sequence[Tensor], layers: Layers) -> None:
        self.parameters, self.layers = parameters, layers
        self._micro_batches: list[GradientSums] = []

    @contextmanager
    def watching(self, scale: float) -> Iterator[None]:
        """Surrounds one backward pass, whose gradient is `scale` times that of the mean loss per token."""
        sums = GradientSums(len(self.layers), scale)
        self._micro_batches.append(sums)
        with ExitStack() as hooks:
            for layer, parameter in zip(self.layers.of_parameter, self.parameters, strict=True):
                hooks.enter_context(parameter.register_hook(partial(sums.add, layer)))
            yield
        sums.flush()

    def metrics(self) -> dict[str, float]:
        """The mean over the micro-batches, or nothing if the rank had none."""
        count = sum(parameter.numel() for parameter in self.parameters)
        each = []
        for sums in self._micro_batches:
            table = sums.table().cpu()
            table[0, DEAD:] += count - table[:, COUNT].sum()  # what the backward pass did not reach is dead
            each.append(metrics(table))
        if not each:
            return {}
        return {name: sum(one[name] for one in each) / len(each) for name in METRICS}

    def first_non_finite(self) -> str | None:
        """The first layer that a backward pass reached with NaN or inf."""
        found = (sums.first_non_finite() for sums in self._micro_batches)
        return next((self.layers.names[layer] for layer in found if layer is not None), None)
