"""The one figure that a run is judged by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stillhouse import console


@dataclass(frozen=True)
class MainMetric:
    key: str = "loss"  # in a validation
    name: str = "validation loss"
    higher_is_better: bool = False

    def cost(self, val: Mapping[str, Any]) -> float:
        """Lower is better. It is infinite if the validation has no sound value."""
        value = val.get(self.key, math.nan)
        if not math.isfinite(value):
            return math.inf
        return -value if self.higher_is_better else value

    def change(self, start: Mapping[str, Any], now: Mapping[str, Any]) -> str:
        before, after = (console.number(val.get(self.key)) for val in (start, now))
        if self.key not in start:
            return f"{self.name} is {after}"
        if before == after:
            return f"{self.name} is {after}, as at the start"
        return f"{self.name} {'rose' if now[self.key] > start[self.key] else 'fell'} from {before} to {after}"
