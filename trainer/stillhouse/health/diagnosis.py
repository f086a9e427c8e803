"""Naming the rank, the layer and the examples behind a bad step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from stillhouse.health.gradients import layer_of

WORST_EXAMPLES = 3


@dataclass
class Evidence:
    """What one rank saw of a step, on its own data."""

    grad_norm: float
    losses: list[tuple[float, str]]  # each example's mean loss and source
    layer: str | None  # where NaN or inf first appeared


@contextmanager
def non_finite_outputs(module: nn.Module) -> Iterator[list[str]]:
    """Collects, in order, the layers whose output is not finite. It waits for the device at each one."""
    found: list[str] = []

    def check(name: str, _: nn.Module, __: object, output: object) -> None:
        if isinstance(output, Tensor) and not output.isfinite().all():
            found.append(layer_of(f"{name}.weight"))

    with ExitStack() as hooks:
        for name, part in module.named_modules():
            if name and not any(part.children()):
                hooks.enter_context(part.register_forward_hook(partial(check, name)))
        yield found


def diagnose(evidence: Sequence[Evidence], largest_layer: str) -> str:
    """Describes each rank that saw NaN or inf, or else the one with the largest gradient norm, one line each.

    `largest_layer` has the largest reduced gradient. It is named for a rank that saw no layer with NaN or inf.
    """
    culprits = [rank for rank, seen in enumerate(evidence) if seen.layer or not math.isfinite(seen.grad_norm)]
    if not culprits:
        culprits = [max(range(len(evidence)), key=lambda rank: evidence[rank].grad_norm)]
    lines = []
    for rank in culprits:
        seen = evidence[rank]
        worst = sorted(seen.losses, key=_worst_first)[:WORST_EXAMPLES]
        layer = f"first bad layer {seen.layer}" if seen.layer else f"largest gradient in {largest_layer}"
        examples = ", ".join(f"{source} (loss {loss:.4g})" for loss, source in worst)
        lines.append(f"\n  rank {rank}: own gradient norm {seen.grad_norm:.4g}; {layer}; worst examples: {examples}")
    return "".join(lines)


def _worst_first(example: tuple[float, str]) -> float:
    """A sort key that puts non-finite losses first, and then the largest."""
    loss, _ = example
    return -loss if math.isfinite(loss) else -math.inf
