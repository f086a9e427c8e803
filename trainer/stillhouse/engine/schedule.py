"""The learning rate, as a function of the step."""

import math
from dataclasses import dataclass

from stillhouse.files.stored_json import Total
from stillhouse.recipe.schema import Optim


@dataclass(frozen=True)
class Schedule:
    kind: str
    peak: float
    steps: Total
    warmup_steps: Total
    decay_after: Total  # the last step that does not depend on the run's length

    @classmethod
    def of(cls, optim: Optim, steps: int) -> "Schedule":
        decay_steps = steps // 5 if optim.decay_steps is None else optim.decay_steps
        decay_after = {"constant": steps, "cosine": 0, "wsd": steps - decay_steps}[optim.schedule]
        return cls(optim.schedule, optim.lr, steps, optim.warmup_steps, max(decay_after, optim.warmup_steps))

    def shared_steps(self, by_epochs: bool) -> int:
        """How many steps a longer run would take alike. With epochs the last is not one, since it is cut short."""
        return min(self.decay_after, self.steps - by_epochs)

    def branch_step(self, by_epochs: bool) -> int | None:
        """The step from which a longer run could go on, if that saves more than the warm-up and is not the last."""
        step = self.shared_steps(by_epochs)
        return step if self.kind != "cosine" and 0 < step < self.steps else None

    def lr(self, step: int) -> float:
        """Steps count from 1. The decay would reach zero one step after the last."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if step <= self.decay_after:
            return self.peak
        done = (step - 1 - self.decay_after) / (self.steps - self.decay_after)
        return self.peak * ((1 + math.cos(math.pi * done)) / 2 if self.kind == "cosine" else 1 - done)
