"""One optimizer step: micro-batches, gradient statistics, the guard's verdict, the update."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.batching import deal
from stillhouse.corpus.sampler import Draw
from stillhouse.engine import generators
from stillhouse.engine.backend import Backend
from stillhouse.engine.meters import Stopwatch, peak_memory
from stillhouse.errors import Failure
from stillhouse.health import gradients
from stillhouse.health.diagnosis import Evidence, diagnose, non_finite_outputs
from stillhouse.health.gradients import COUNT, DEAD, FIGURES, SQUARES, OwnGradient
from stillhouse.health.guard import OVERFLOW, Guard
from stillhouse.health.updates import UpdateSample
from stillhouse.tasks.base import Output, Task

# What each rank tells the others, in the step's one collective.
SHARED = ("loss_sum", "weight", "tokens", "forward_ms", "compute_ms", "peak_memory_mib", *FIGURES, "stop", "save")


@dataclass
class Outcome:
    row: dict[str, Any]
    stop: bool  # whether any rank was asked to
    save: bool


@dataclass
class Work:
    """What one rank did in a step."""

    forward: Stopwatch
    compute: Stopwatch
    own: OwnGradient | None
    outputs: list[tuple[list[Draw], Output]] = field(default_factory=list)

    def figures(self) -> dict[str, float]:
        draws = [draw for batch, _ in self.outputs for draw in batch]
        losses = [output.loss for _, output in self.outputs]
        return (self.own.figures() if self.own else {}) | {
            "loss_sum": sum(torch.stack(losses).tolist()) if losses else 0.0,
            "weight": sum(draw.weight for draw in draws),
            "tokens": sum(draw.size for draw in draws),
            "forward_ms": self.forward.milliseconds(),
            "compute_ms": self.compute.milliseconds(),
        }

    def example_losses(self) -> list[tuple[float, str]]:
        return [
            (loss / draw.weight, draw.read().source)
            for batch, output in self.outputs
            for draw, loss in zip(batch, output.per_example()[:, 0].tolist(), strict=True)
        ]


class Stepper:
    def __init__(self, task: Task, backend: Backend, guard: Guard) -> None:
        self.task, self.backend, self.guard, self.ranks = task, backend, guard, backend.ranks
        self.layers = gradients.rows_by_layer(backend.names)
        self._layer_of_row = torch.tensor([list(self.layers).index(gradients.layer_of(name)) for name in backend.names])

    def take(self, step: int, draws: list[Draw], lr: float, wishes: dict[str, Callable[[], bool]]) -> Outcome:
        """`wishes` has the tests `stop` and `save`, which are put as late as possible."""
        backend, recipe, scale = self.backend, self.task.recipe, self.backend.loss_scale.value
        detailed = step % recipe.log.every == 0
        random_state = generators.capture(self.ranks.device)

        work = self._accumulate(draws, OwnGradient(backend.parameters) if detailed else None)
        table, ranks = self._exchange(work, wishes)
        whole, layers = gradients.figures(table), self._by_layer(table)
        loss = sum(rank["loss_sum"] for rank in ranks) / sum(rank["weight"] for rank in ranks)
        problem = self.guard.judge(loss, whole["grad_norm"], backend.loss_scale)

        shrink = min(recipe.optim.clip / (whole["grad_norm"] + 1e-6), 1.0) if recipe.optim.clip and not problem else 1.0
        update = UpdateSample(self._counted(backend.pieces), backend.parameters) if detailed else None
        if problem:
            backend.discard_gradients()
        else:
            backend.step(lr, shrink)
            dead = [name for name, sums in zip(self.layers, layers.tolist(), strict=True) if sums[DEAD] == sums[COUNT]]
            self.guard.watch(dead, ranks)
        if problem not in (None, OVERFLOW):
            generators.restore_torch(random_state, self.ranks.device)
            largest_layer = list(self.layers)[int(layers[:, SQUARES].argmax())]
            self._report(f"step {step} was skipped for {problem}", draws, largest_layer)
        backend.loss_scale.update(overflowed=problem == OVERFLOW)

        row = {"loss": loss, **whole, "lr": lr, "tokens": sum(draw.size for draw in draws), "examples": len(draws)}
        row |= {"loss_scale": scale, "clipped": int(shrink < 1), "skipped": int(bool(problem))}
        if update:
            row |= _rank_figures(ranks) | self._layer_figures(layers, update)
        return Outcome(row, any(rank["stop"] for rank in ranks), any(rank["save"] for rank in ranks))

    def _accumulate(self, draws: list[Draw], own: OwnGradient | None) -> Work:
        """Runs this rank's micro-batches. The reduced gradient is then that of the step's loss per unit of weight."""
        backend, ranks = self.backend, self.ranks
        batches = deal(draws, ranks.size, int(self.task.recipe.train.micro_batch_tokens), self.task.padded)[ranks.rank]
        factor = ranks.size / sum(draw.weight for draw in draws)  # the back ends average over ranks
        grad_scale = factor * backend.loss_scale.value
        work = Work(Stopwatch(ranks.device), Stopwatch(ranks.device), own)
        for number, batch in enumerate(batches, 1):
            # A rank without an example must still take part in the reduction, so it runs one at no weight.
            examples = [draw.read() for draw in batch or [min(draws, key=lambda draw: draw.size)]]
            watching = own.watching(grad_scale * sum(draw.weight for draw in batch)) if own and batch else nullcontext()
            with work.compute.running(), backend.accumulating(last=number == len(batches)):
                with work.forward.running():
                    output = Output(*backend.forward(examples, grad_scale))
                with watching:
                    backend.backward(output.loss * (factor if batch else 0.0))
            if batch:
                work.outputs.append((batch, output._replace(loss=output.loss.detach())))
        return work

    def _counted(self, items: list[Any]) -> list[Any]:
        """This rank's part of what goes with `backend.pieces`. Under DDP all have everything, and share the work."""
        return items if self.backend.sharded else items[self.ranks.rank :: self.ranks.size]

    def _exchange(self, work: Work, wishes: dict[str, Callable[[], bool]]) -> tuple[Tensor, list[dict[str, float]]]:
        """The reduced gradient's sums by parameter, and what each rank has to say.

        This is where a GPU is waited for.
        """
        backend = self.backend
        parts = self._counted(list(zip(backend.pieces, backend.gradients(), strict=True)))
        sums = {piece.index: gradients.gradient_sums(gradient, backend.loss_scale.value) for piece, gradient in parts}
        sizes = {piece.index: len(gradient) for piece, gradient in parts}
        table = gradients.sums_table(sums, sizes, len(backend.parameters))

        told = work.figures() | {"peak_memory_mib": peak_memory(self.ranks.device) / 2**20}
        told |= {name: test() for name, test in wishes.items()}
        numbers = torch.tensor([float(told.get(name, math.nan)) for name in SHARED], dtype=torch.float64)
        stacked = self.ranks.stack(torch.cat([table.flatten(), numbers]))
        tables, everyone = stacked.split([table.numel(), len(SHARED)], 1)
        return tables.sum(0).view_as(table), [dict(zip(SHARED, row, strict=True)) for row in everyone.tolist()]

    def _by_layer(self, table: Tensor) -> Tensor:
        return table.new_zeros(len(self.layers), table.shape[1]).index_add_(0, self._layer_of_row, table)

    def _layer_figures(self, layers: Tensor, update: UpdateSample) -> dict[str, float]:
        row: dict[str, float] = {}
        moves = self._by_layer(self.ranks.stack(update.squares()).sum(0)).tolist()
        for name, sums, (moved, size) in zip(self.layers, layers, moves, strict=True):
            figures = gradients.figures(sums[None])
            row |= {f"layer/{name}/{figure}": figures[figure] for figure in ("grad_norm", "grad_dead_pct")}
            if size:
                row[f"layer/{name}/update_ratio"] = math.sqrt(moved / size)
        return row

    def _report(self, what: str, draws: list[Draw], largest_layer: str) -> None:
        """Runs the step again under observation, which would be too slow for every step."""
        own = OwnGradient(self.backend.parameters)
        with non_finite_outputs(self.task.module) as bad_outputs:
            work = self._accumulate(draws, own)
        self.backend.discard_gradients()
        layer = None
        if (row := own.first_non_finite()) is not None:
            layer = bad_outputs[0] if bad_outputs else gradients.layer_of(self.backend.names[row])
        evidence = Evidence(own.figures().get("grad_norm", 0.0), work.example_losses(), layer)
        diagnosis = what + diagnose(self.ranks.gather(evidence), largest_layer)
        if self.guard.gives_up:
            raise Failure(
                f"stopping after {self.guard.memory.skips_in_a_row} skipped steps in a row; "
                f"none of them was saved. {diagnosis}\n"
                "If the same examples recur, mend them. Otherwise lower optim.lr, or train in a wider precision."
            )
        console.warn(diagnosis)


def _rank_figures(ranks: list[dict[str, float]]) -> dict[str, float]:
    row: dict[str, float] = {}
    for number, rank in enumerate(ranks):
        figures = {name: rank[name] for name in ("tokens", "compute_ms", "peak_memory_mib")}
        if rank["weight"]:
            figures |= {"loss": rank["loss_sum"] / rank["weight"]} | {name: rank[name] for name in FIGURES}
        row |= {f"rank{number}/{name}": value for name, value in figures.items()}
    return row
