"""Validation that counts each example once on any number of ranks, and leaves training's generators alone."""

import hashlib
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillhouse.corpus.batching import deal
from stillhouse.corpus.examples import Examples
from stillhouse.corpus.sampler import Draw
from stillhouse.engine.ranks import Ranks
from stillhouse.files import storage
from stillhouse.models.kernels.collated import moved
from stillhouse.tasks.base import Metrics, Output, Task

DEALT_AT_ONCE = 1024
# A forward pass costs about a third of a step, so this many validated tokens per trained one stay under 5% of a run.
DEFAULT_BUDGET = 0.13
SMALLEST_SAMPLE = 2**14  # tokens


@dataclass
class Validations:
    """The first validation and the latest one, which checkpoints keep."""

    start: Metrics = field(default_factory=dict)
    last: Metrics = field(default_factory=dict)
    last_step: int = -1

    def add(self, step: int, val: Metrics) -> None:
        if step == 0:
            self.start = val
        self.last, self.last_step = val, step

    def at(self, step: int) -> Metrics:
        return self.last if step == self.last_step else {}

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def validation_fingerprint(task: Task) -> str:
    """It is the same for two runs if their main metrics can be compared."""
    if task.exam:
        return task.exam.fingerprint
    examples, content = task.scored()[0], hashlib.sha256()
    for example in (examples[i] for i in range(len(examples))):
        for part in (example.ids, example.weights):
            content.update(b"|" if part is None else part.numpy().tobytes() + b"|")
    return storage.fingerprint([task.loss_settings(), content.hexdigest()])


def default_windows(run_tokens: int, window: int) -> int:
    """How many windows of text a run validates on: about a hundredth of its tokens.

    The tokens are a power of two, so that runs of about the same length have the same windows.
    """
    tokens = max(2 ** math.floor(math.log2(run_tokens / 100)), SMALLEST_SAMPLE)
    return math.ceil(tokens / window)


def default_interval(usual: int, steps: int, batch_tokens: int, scored: list[Examples]) -> int:
    """The least multiple of `usual` steps that keeps a run's validations, with its first and last, within budget."""
    tokens = sum(examples.size(row) for examples in scored for row in range(len(examples)))
    after_the_first = max(math.floor(DEFAULT_BUDGET * steps * batch_tokens / max(tokens, 1)) - 1, 1)
    return usual * math.ceil(steps / after_the_first / usual)


def validate(
    task: Task,
    ranks: Ranks,
    computing: AbstractContextManager[object],
    budget: int,
    examines: bool,
    thorough: bool = False,
) -> Metrics:
    """In micro-batches of `budget` tokens, inside the back end's context for `computing`."""
    task.module.eval()
    with torch.no_grad(), torch.random.fork_rng([ranks.device] if ranks.device.type == "cuda" else []), computing:
        val = task.validate(partial(_measure, task, ranks, budget), ranks, thorough)
        val = task.examine(ranks) | val if examines else val
    task.module.train()
    return val


def _measure(task: Task, ranks: Ranks, budget: int, examples: Examples) -> Tensor:
    found: dict[int, list[float]] = {}
    for start in range(0, len(examples), DEALT_AT_ONCE):
        draws = [Draw(examples, row, examples.size(row)) for row in range(len(examples))[start:][:DEALT_AT_ONCE]]
        batches = deal(draws, ranks.size, budget, task.padded)[ranks.rank]
        for batch in filter(None, batches):
            inputs = moved(task.collate([draw.read() for draw in batch]), ranks.device)
            metrics = Output(*task.module(inputs, 1.0)).per_example()
            found.update(zip((draw.row for draw in batch), metrics.tolist(), strict=True))
    everyone = {row: metrics for part in ranks.gather(found) for row, metrics in part.items()}
    return torch.tensor([everyone[row] for row in range(len(examples))], dtype=torch.float64)
