"""Gradient statistics, built from sums that add up across tensors and ranks. Nothing here waits for the device."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

DEAD_BELOW = 1e-8
SUM, MAGNITUDE, SQUARES, DEAD, COUNT = range(5)
FIGURES = ("grad_norm", "grad_mean", "grad_std", "grad_dead_pct")
CPU_CHUNK, GPU_CHUNK = 2**20, 2**23  # a CPU's chunk stays in its cache through all four sums


@torch.no_grad()
def gradient_sums(gradient: Tensor, scale: float = 1.0) -> Tensor:
    """SUM, MAGNITUDE, SQUARES and DEAD of `gradient / scale`, in float64."""
    flat = (gradient.to_dense() if gradient.is_sparse else gradient).reshape(-1)
    parts = []
    for chunk in flat.split(CPU_CHUNK if flat.is_cpu else GPU_CHUNK):
        chunk = chunk.float()
        size = chunk.abs()
        parts += [chunk.sum(), size.sum(), chunk.dot(chunk), size.lt_(DEAD_BELOW * scale).sum()]
    sums = torch.stack(parts).view(-1, 4).sum(0, dtype=torch.float64)
    if scale != 1:
        sums[:DEAD] /= scale
        sums[SQUARES] /= scale
    return sums


def sums_table(sums: dict[int, Tensor], sizes: dict[int, int], rows: int) -> Tensor:
    """[rows, 5] on the CPU, with `sums` and `sizes` in their rows. A row with a size and no sums is all dead."""
    table = torch.zeros(rows, 5, dtype=torch.float64)
    table[list(sizes), DEAD:] = torch.tensor(list(sizes.values()), dtype=torch.float64)[:, None]
    if sums:
        device = next(iter(sums.values())).device
        table[list(sums), :COUNT] = torch.stack([part.to(device) for part in sums.values()]).cpu()
    return table


def figures(table: Tensor) -> dict[str, float]:
    """Norm, mean magnitude, deviation of the signed values, and dead share, over a table's rows."""
    total, magnitude, squares, dead, count = table.sum(0).tolist()
    deviation = math.sqrt(max(squares / count - (total / count) * (total / count), 0.0))
    return dict(zip(FIGURES, (math.sqrt(squares), magnitude / count, deviation, 100 * dead / count), strict=True))


def layer_of(name: str) -> str:
    """The numbered block that a parameter belongs to, or else its module."""
    block = re.match(r".*?\.\d+(?=\.)", name)
    return block.group() if block else name.rpartition(".")[0] or name


def rows_by_layer(names: Sequence[str]) -> dict[str, list[int]]:
    layers = defaultdict(list)
    for row, name in enumerate(names):
        layers[layer_of(name)].append(row)
    return dict(layers)


class OwnGradient:
    """Watches what this rank's own data contributes, as it passes on its way to being reduced."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self._micro_batches: list[dict[int, Tensor]] = []

    @contextmanager
    def watching(self, scale: float) -> Iterator[None]:
        """Surrounds one backward pass, whose gradient is `scale` times that of the mean loss per token."""
        seen: dict[int, Tensor] = {}
        self._micro_batches.append(seen)

        def note(row: int, gradient: Tensor) -> None:
            seen[row] = gradient_sums(gradient, scale)

        with ExitStack() as hooks:
            for row, parameter in enumerate(self.parameters):
                hooks.enter_context(parameter.register_hook(partial(note, row)))
            yield

    def figures(self) -> dict[str, float]:
        """The mean over the micro-batches, or nothing if the rank had none."""
        sizes = {row: parameter.numel() for row, parameter in enumerate(self.parameters)}
        each = [figures(sums_table(seen, sizes, len(sizes))) for seen in self._micro_batches]
        return {name: sum(one[name] for one in each) / len(each) for name in FIGURES if each}

    def first_non_finite(self) -> int | None:
        """The first parameter that a backward pass reached with NaN or inf."""
        return next(
            (row for seen in self._micro_batches for row, sums in seen.items() if not sums.isfinite().all()), None
        )
