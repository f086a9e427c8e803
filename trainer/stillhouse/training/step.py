"""One optimizer step: micro-batches, gradient statistics, the guard's verdict, the update."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.sampler import Draw
from stillhouse.engine import generators
from stillhouse.engine.backends.plain import Backend
from stillhouse.engine.meters import Stopwatch, peak_memory
from stillhouse.errors import Failure
from stillhouse.health import gradients
from stillhouse.health.diagnosis import Evidence, diagnose, non_finite_outputs
from stillhouse.health.gradients import COUNT, DEAD, METRICS, SQUARES, GradientSums, Layers, OwnGradient
from stillhouse.health.guard import Guard
from stillhouse.health.updates import UpdateSample
from stillhouse.tasks.base import Output, Task
from stillhouse.training.feeding import Feeder
from stillhouse.training.kernels import Kernels
from stillhouse.training.shrinking import Shrinker

T = TypeVar("T")
# What each rank tells the others in every step, in one collective with the gradient's sums.
SHARED = ("loss_sum", "weight", "tokens", "forward_ms", "compute_ms", "peak_memory_mib", *METRICS, "stop", "save")


@dataclass
class Outcome:
    row: dict[str, float]
    stop: bool  # whether any rank wants to stop
    save: bool  # or to save


@dataclass
class Work:
    """What one rank did in a step."""

    forward: Stopwatch
    compute: Stopwatch
    own: OwnGradient | None
    outputs: list[tuple[list[Draw], Output]] = field(default_factory=list)

    def amounts(self) -> dict[str, float]:
        draws = [draw for batch, _ in self.outputs for draw in batch]
        return {"weight": sum(draw.weight for draw in draws), "tokens": sum(draw.size for draw in draws)}

    def details(self) -> dict[str, float]:
        """They wait for the device, so only a step with all figures has them."""
        return self.own.metrics() | {"compute_ms": self.compute.milliseconds()} if self.own else {}

    def loss_sum(self, device: torch.device) -> Tensor:
        losses = [output.loss for _, output in self.outputs] or [torch.zeros((), device=device)]
        return torch.stack(losses).sum(dtype=torch.float64)

    def example_losses(self) -> list[tuple[float, str]]:
        return [
            (loss / draw.weight, draw.read().source)
            for batch, output in self.outputs
            for draw, loss in zip(batch, output.per_example()[:, 0].tolist(), strict=True)
        ]


@dataclass
class Reduced:
    """What every rank knows once a step's gradient has been reduced."""

    by_layer: Tensor  # [layers, 5]: the sums of the unscaled gradient
    ranks: list[dict[str, float]]  # each rank's SHARED numbers
    scale: float  # the loss scale that the gradient carries

    @property
    def loss(self) -> float:
        return sum(rank["loss_sum"] for rank in self.ranks) / sum(rank["weight"] for rank in self.ranks)

    @property
    def is_finite(self) -> bool:
        return bool(self.by_layer.isfinite().all())


class Stepper:
    def __init__(self, task: Task, backend: Backend, guard: Guard, shrinker: Shrinker) -> None:
        self.task, self.backend, self.guard, self.ranks = task, backend, guard, backend.ranks
        self.shrinker, self.layers = shrinker, Layers(backend.names)
        self.feeder, self.kernels = Feeder(task, shrinker, self.ranks), Kernels(task, self.ranks, self._run_and_drop)
        self._ms_per_token = 0.0  # of the last step's forward passes; this step's are known only after its one wait

    def take(
        self, step: int, draws: list[Draw], lr: float, requests: dict[str, Callable[[], bool]], upcoming: list[Draw]
    ) -> Outcome:
        """`requests` has two functions, `stop` and `save`, that say whether this rank wants to.

        They are called after the backward pass, so that a signal during the step ends the run with this step.
        `upcoming` has the next step's draws.
        """
        backend, recipe = self.backend, self.task.recipe
        detailed = step % recipe.log.every == 0
        random_state = generators.capture(self.ranks.device)

        def attempt(scale: float) -> Reduced:
            generators.restore_torch(random_state, self.ranks.device)  # every attempt has the same dropout
            own = OwnGradient(backend.parameters, self.layers) if detailed else None
            work = self._accumulate(draws, own, scale)
            self.feeder.look_ahead(upcoming)
            return self._exchange(work, scale, requests)

        with self.kernels.in_use():
            reduced = self._without_overflow(attempt)
        whole = gradients.metrics(reduced.by_layer)
        problem = self.guard.judge(reduced.loss, whole["grad_norm"])

        shrink = min(recipe.optim.clip / (whole["grad_norm"] + 1e-6), 1.0) if recipe.optim.clip and not problem else 1.0
        update = UpdateSample(self._counted(backend.pieces), backend.parameters, self.layers) if detailed else None
        if problem:
            backend.discard_gradients()
            generators.restore_torch(random_state, self.ranks.device)
            self._report(f"step {step} was skipped for {problem}", draws, reduced)
        else:
            backend.step(lr, reduced.scale / shrink)
            backend.loss_scale.update(reduced.scale)
            self._watch(reduced)

        tokens = sum(draw.size for draw in draws)
        row = {"loss": reduced.loss, **whole, "lr": lr, "tokens": tokens, "examples": len(draws)}
        row |= {"loss_scale": reduced.scale, "clipped": int(shrink < 1), "skipped": int(bool(problem))}
        if update:
            row |= _rank_metrics(reduced.ranks) | self._layer_metrics(reduced.by_layer, update)
        return Outcome(row, any(rank["stop"] for rank in reduced.ranks), any(rank["save"] for rank in reduced.ranks))

    def _without_overflow(self, attempt: Callable[[float], Reduced]) -> Reduced:
        """Lowers fp16's loss scale until the gradient is finite, so that an overflow costs no step and no data."""
        for number, scale in enumerate(self.backend.loss_scale.attempts()):
            if number:
                self.backend.discard_gradients()
            reduced = self.shrinker.retrying(partial(attempt, scale), self.backend.abandon_step)
            if reduced.is_finite or not math.isfinite(reduced.loss):  # no scale mends a loss
                break
        return reduced

    def _run_and_drop(self, draws: list[Draw]) -> None:
        self.shrinker.retrying(partial(self._accumulate, draws, None, 1.0), self.backend.abandon_step)
        self.backend.discard_gradients()

    def _accumulate(self, draws: list[Draw], own: OwnGradient | None, scale: float) -> Work:
        """Runs this rank's micro-batches.

        The reduced gradient is then `scale` times that of the step's loss per unit of weight.
        """
        backend, ranks = self.backend, self.ranks
        batches = self.feeder.micro_batches(draws)
        factor = ranks.size / sum(draw.weight for draw in draws)  # the back ends average over ranks
        grad_scale = factor * scale
        work = Work(Stopwatch(ranks.device), Stopwatch(ranks.device), own)
        for number, batch in enumerate(batches, 1):
            inputs = self.feeder.inputs(batch, draws)
            watching = own.watching(grad_scale * sum(draw.weight for draw in batch)) if own and batch else nullcontext()
            with work.compute.running(), backend.accumulating(last=number == len(batches)):
                with work.forward.running():
                    output = Output(*backend.forward(inputs, grad_scale))
                with watching:
                    backend.backward(output.loss * (factor if batch else 0.0), scale)
            if batch:
                work.outputs.append((batch, output._replace(loss=output.loss.detach())))
        return work

    def _counted(self, items: list[T]) -> list[T]:
        """Of a list with an item for each of `backend.pieces`, the items that this rank adds to the statistics.

        Under ZeRO a rank has only its own pieces. Under DDP each has all of them, so they divide the work.
        """
        if self.backend.sharded:
            return items
        # Neighbours stay together, since a layer's gradients are summed in one go.
        start, stop = (len(items) * rank // self.ranks.size for rank in (self.ranks.rank, self.ranks.rank + 1))
        return items[start:stop]

    def _exchange(self, work: Work, scale: float, requests: dict[str, Callable[[], bool]]) -> Reduced:
        """Sums this rank's part of the gradient, and gathers that from all ranks. Only this waits for the GPU."""
        backend, device, sums = self.backend, self.ranks.device, GradientSums(len(self.layers), scale)
        for piece, gradient in self._counted(list(zip(backend.pieces, backend.gradients(), strict=True))):
            sums.add(self.layers.of_parameter[piece.index], gradient)
        table = sums.table().to(device, non_blocking=True)

        told = work.amounts() | work.details() | {name: test() for name, test in requests.items()}
        told |= {"forward_ms": self._ms_per_token * told["tokens"], "peak_memory_mib": peak_memory(device) / 2**20}
        numbers = torch.tensor([float(told.get(name, math.nan)) for name in SHARED[1:]], dtype=torch.float64)
        parts = [table.flatten(), work.loss_sum(device)[None], numbers.to(device, non_blocking=True)]
        stacked = self.ranks.stack(torch.cat(parts))
        self._ms_per_token = work.forward.milliseconds() / max(told["tokens"], 1)
        tables, everyone = stacked.split([table.numel(), len(SHARED)], 1)
        ranks = [dict(zip(SHARED, row, strict=True)) for row in everyone.tolist()]
        return Reduced(tables.sum(0).view_as(table), ranks, scale)

    def _watch(self, reduced: Reduced) -> None:
        layers = zip(self.layers.names, reduced.by_layer.tolist(), strict=True)
        self.guard.watch([name for name, sums in layers if sums[DEAD] == sums[COUNT]], reduced.ranks)
        self.guard.watch_scale(self.backend.loss_scale)

    def _layer_metrics(self, by_layer: Tensor, update: UpdateSample) -> dict[str, float]:
        row: dict[str, float] = {}
        moves = self.ranks.stack(update.squares()).sum(0).tolist()
        for name, sums, (change, size) in zip(self.layers.names, by_layer, moves, strict=True):
            metrics = gradients.metrics(sums[None])
            row |= {f"layer/{name}/{metric}": metrics[metric] for metric in ("grad_norm", "grad_dead_pct")}
            if size:
                row[f"layer/{name}/update_ratio"] = math.sqrt(change / size)
        return row

    def _report(self, what: str, draws: list[Draw], reduced: Reduced) -> None:
        """Runs the step again under observation, which would be too slow for every step."""
        own = OwnGradient(self.backend.parameters, self.layers)
        with non_finite_outputs(self.task.module) as bad_outputs:
            work = self._accumulate(draws, own, reduced.scale)
        self.backend.discard_gradients()
        layer = own.first_non_finite()
        if layer and bad_outputs:
            layer = bad_outputs[0]
        evidence = Evidence(own.metrics().get("grad_norm", 0.0), work.example_losses(), layer)
        largest_layer = self.layers.names[int(reduced.by_layer[:, SQUARES].argmax())]
        diagnosis = what + diagnose(self.ranks.gather(evidence), largest_layer)
        if self.guard.gives_up:
            raise Failure(
                f"stopping after {self.guard.memory.skips_in_a_row} skipped steps in a row; "
                f"none of them was saved. {diagnosis}\n"
                "If the same examples recur, mend them. Otherwise lower optim.lr, or set a wider train.precision."
            )
        console.warn(diagnosis)


def _rank_metrics(ranks: list[dict[str, float]]) -> dict[str, float]:
    row: dict[str, float] = {}
    for number, rank in enumerate(ranks):
        metrics = {name: rank[name] for name in ("tokens", "compute_ms", "peak_memory_mib")}
        if rank["weight"]:
            metrics |= {"loss": rank["loss_sum"] / rank["weight"]} | {name: rank[name] for name in METRICS}
        row |= {f"rank{number}/{name}": value for name, value in metrics.items()}
    return row
