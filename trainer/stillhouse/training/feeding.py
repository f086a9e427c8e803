"""A rank's micro-batches, from their draws to the device."""

from typing import Any

from stillhouse.corpus.batching import deal
from stillhouse.corpus.sampler import Draw
from stillhouse.engine.ranks import Ranks
from stillhouse.models.kernels.collated import moved
from stillhouse.tasks.base import Task
from stillhouse.training.shrinking import Shrinker


class Feeder:
    """A GPU is still busy with one micro-batch while the host collates the next. `look_ahead` carries that on."""

    def __init__(self, task: Task, shrinker: Shrinker, ranks: Ranks) -> None:
        self._task, self._shrinker, self._ranks = task, shrinker, ranks
        self._ready: tuple[list[Draw], Any] | None = None

    def micro_batches(self, draws: list[Draw]) -> list[list[Draw]]:
        """This rank's share of a step. Some may be empty."""
        return deal(draws, self._ranks.size, self._shrinker.micro_batch.tokens, self._task.padded)[self._ranks.rank]

    def inputs(self, batch: list[Draw], draws: list[Draw]) -> Any:
        """A rank without an example must still take part in the reduction, so it gets the step's shortest."""
        batch = batch or [min(draws, key=lambda draw: draw.size)]
        ready, self._ready = self._ready, None
        if ready and ready[0] == batch:
            return ready[1]
        return moved(self._task.collate([draw.read() for draw in batch]), self._ranks.device)

    def look_ahead(self, draws: list[Draw]) -> None:
        """Sends the next step's first micro-batch on its way, before the host waits for this step."""
        if draws and self._ranks.device.type != "cpu" and (first := self.micro_batches(draws)[0]):
            self._ready = first, self.inputs(first, draws)
