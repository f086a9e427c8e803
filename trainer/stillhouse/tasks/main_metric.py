"""The one figure that a run is judged by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stillhouse import console
from stillhouse.recipe.schema import flatten

BUNDLED = "bundled"  # the group of a validation that has an encoder's R² on the bundled test set


@dataclass(frozen=True)
class MainMetric:
    key: str = "loss"  # in a validation; a slash leads into one of its groups
    name: str = "validation loss"
    higher_is_better: bool = False
    beside: tuple[str, ...] = ()  # the keys of the figures that are shown with it

    def value(self, val: Mapping[str, Any]) -> float | None:
        return flatten(dict(val), separator="/").get(self.key)

    def cost(self, val: Mapping[str, Any]) -> float:
        """Lower is better. It is infinite if the validation has no sound value."""
        value = self.value(val)
        if value is None or not math.isfinite(value):
            return math.inf
        return -value if self.higher_is_better else value

    def change(self, start: Mapping[str, Any], now: Mapping[str, Any]) -> str:
        first, last = self.value(start), self.value(now)
        before, after = console.number(first), console.number(last)
        if first is None or last is None:
            return f"{self.name} is {after}"
        if before == after:
            return f"{self.name} is {after}, as at the start"
        return f"{self.name} {'rose' if last > first else 'fell'} from {before} to {after}"
