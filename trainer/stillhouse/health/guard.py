"""Sets the gradient norm above which a step is skipped, and warns about lasting problems. All ranks agree."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from stillhouse import console
from stillhouse.engine.precision import LossScale
from stillhouse.recipe import schema

NON_FINITE, SPIKE = "a non-finite loss or gradient", "a gradient spike"
SPIKE_HISTORY, SPIKE_HISTORY_NEEDED = 50, 5
PATIENCE = 20  # steps in a row that a layer must have no gradient, or a rank be slow, before a warning
SLOW_FACTOR, SLOW_MS = 2.0, 20.0
COLLAPSED_SCALE = 4.0


@dataclass
class Memory:
    norms: list[float] = field(default_factory=list)  # gradient norms of the last steps that were not skipped
    skips_in_a_row: int = 0
    streaks: dict[str, int] = field(default_factory=dict)  # for each symptom, the steps in a row that have shown it
    warned: list[str] = field(default_factory=list)


class Guard:
    def __init__(self, settings: schema.Guard) -> None:
        self.settings, self.memory = settings, Memory()

    @property
    def limit(self) -> float:
        """The largest gradient norm that the next step may have."""
        norms, factor = self.memory.norms, self.settings.spike_factor
        return factor * median(norms) if factor and len(norms) >= SPIKE_HISTORY_NEEDED else math.inf

    def note(self, is_skipped: bool, loss: float, norm: float) -> str | None:
        """Takes a step's verdict, and returns why it was skipped, if it was."""
        memory = self.memory
        if is_skipped:
            memory.skips_in_a_row += 1
            return SPIKE if math.isfinite(loss + norm) else NON_FINITE
        memory.norms = [*memory.norms, norm][-SPIKE_HISTORY:]
        memory.skips_in_a_row = 0
        return None

    @property
    def gives_up(self) -> bool:
        return self.memory.skips_in_a_row >= self.settings.max_skips

    def watch(self, dead_layers: Sequence[str], ranks: Sequence[dict[str, float]]) -> None:
        """Warns about dead layers and slow ranks. Call it after a step that was not skipped.

        `dead_layers` had no gradient at all, and `ranks` has each rank's `tokens` and `forward_ms`.
        """
        symptoms = [f"{layer} has had no gradient for {PATIENCE} steps, so it is not learning" for layer in dead_layers]
        symptoms += [
            f"rank {rank} is over {SLOW_FACTOR:g} times slower than the others, which wait for it; "
            "check its device and its disk"
            for rank in _slow_ranks(ranks)
        ]
        self.memory.streaks = {symptom: self.memory.streaks.get(symptom, 0) + 1 for symptom in symptoms}
        for symptom, steps in self.memory.streaks.items():
            if steps >= PATIENCE:
                self._warn_once(symptom)

    def watch_scale(self, loss_scale: LossScale) -> None:
        if loss_scale.enabled and loss_scale.value <= COLLAPSED_SCALE:
            self._warn_once(
                f"fp16's loss scale has collapsed to {COLLAPSED_SCALE:g} or less; "
                "lower optim.lr, or train in bf16 or fp32"
            )

    def _warn_once(self, message: str) -> None:
        if message not in self.memory.warned:
            self.memory.warned.append(message)
            console.warn(message)

    def state_dict(self) -> dict[str, object]:
        return asdict(self.memory)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.memory = Memory(**copy.deepcopy(state))


def _slow_ranks(ranks: Sequence[dict[str, float]]) -> list[int]:
    # Backward passes end together, at the reduction, so only forward passes show which rank is slow.
    ms_per_token = {rank: seen["forward_ms"] / seen["tokens"] for rank, seen in enumerate(ranks) if seen["tokens"]}
    if len(ms_per_token) < 2:
        return []
    slow = []
    for rank, own in ms_per_token.items():
        usual = median(other for number, other in ms_per_token.items() if number != rank)
        lost_ms = (own - usual) * ranks[rank]["tokens"]
        if own > SLOW_FACTOR * usual and lost_ms > SLOW_MS:
            slow.append(rank)
    return slow
