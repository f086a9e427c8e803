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
from stillhouse.health.gradients import COUNT, DEAD, SQUARES, GradientSums, Layers, OwnGradient
from stillhouse.health.guard import Guard
from stillhouse.health.updates import UpdateSample
from stillhouse.tasks.base import Output, Task
from stillhouse.training import exchange
from stillhouse.training.exchange import Reduced
from stillhouse.training.feeding import Feeder
from stillhouse.training.kernels import Kernels
from stillhouse.training.shrinking import Shrinker

T = TypeVar("T")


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

        def attempt(scale: float) -> tuple[Work, Tensor]:
            generators.restore_torch(random_state, self.ranks.device)  # every attempt has the same dropout
            own = OwnGradient(backend.parameters, self.layers) if detailed else None
            work = self._accumulate(draws, own, scale)
            self.feeder.look_ahead(upcoming)
            return work, self._sum_gradient(scale)

        # A step that overflows fp16 changes nothing, and is run again at a lower scale. So no example is lost to that.
        for scale in backend.loss_scale.attempts():
            with self.kernels.in_use():
                work, table = self.shrinker.retrying(partial(attempt, scale), backend.abandon_step)
            verdict = exchange.judge(self._exchange(work, table, requests), scale, recipe.optim.clip, self.guard.limit)
            update = UpdateSample(self._counted(backend.pieces), backend.parameters, self.layers) if detailed else None
            backend.step(lr, verdict)
            reduced = Reduced.read(verdict, scale)
            if not reduced.has_overflowed:
                break
        self._ms_per_token = work.forward.milliseconds() / max(work.amounts()["tokens"], 1)

        whole = gradients.metrics(reduced.by_layer)
        if problem := self.guard.note(reduced.is_skipped, reduced.loss, whole["grad_norm"]):
            generators.restore_torch(random_state, self.ranks.device)
            self._report(f"step {step} was skipped for {problem}", draws, reduced)
        else:
            backend.loss_scale.update(reduced.scale)
            self._watch(reduced)

        tokens = sum(draw.size for draw in draws)
        row = {"loss": reduced.loss, **whole, "lr": lr, "tokens": tokens, "examples": len(draws)}
        row |= {"loss_scale": reduced.scale, "clipped": int(reduced.is_clipped), "skipped": int(reduced.is_skipped)}
        if update:
            row |= reduced.rank_metrics() | self._layer_metrics(reduced.by_layer, update)
        return Outcome(row, reduced.anyone_wants("stop"), reduced.anyone_wants("save"))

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

    def _sum_gradient(self, scale: float) -> Tensor:
        """This rank's part of the reduced gradient, by layer."""
        backend, sums = self.backend, GradientSums(len(self.layers), scale)
        for piece, gradient in self._counted(list(zip(backend.pieces, backend.gradients(), strict=True))):
            sums.add(self.layers.of_parameter[piece.index], gradient)
        return sums.table()

    def _exchange(self, work: Work, table: Tensor, requests: dict[str, Callable[[], bool]]) -> Tensor:
        device = self.ranks.device
        told = work.amounts() | work.details() | {name: test() for name, test in requests.items()}
        told |= {"forward_ms": self._ms_per_token * told["tokens"], "peak_memory_mib": peak_memory(device) / 2**20}
        return exchange.exchange(self.ranks, table, work.loss_sum(device), told)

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
