"""What a downstream model offers, and how its verdict becomes a loss."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from stillhouse.corpus.examples import Example
from stillhouse.targets.shard import Targets


class DownstreamModel(Protocol):
    metric_names: tuple[str, ...]  # the first is the divergence that training lowers

    def batches(self, examples: list[Example]) -> Iterator[list[int]]:
        """The examples that it takes at once."""

    def compare(self, examples: list[Example], states: list[Targets], step: int | None) -> Tensor:
        """How far its output moves when `states` replace the teacher's: each example's mean metrics, [B, K].

        In training, `step` seeds whatever it samples. With None it is as thorough as it can be.
        """


def teachers(example: Example) -> Targets:
    return {name: x for name in ("y", "pooled") if (x := getattr(example, name)) is not None}


def judge(downstream: DownstreamModel, examples: list[Example], states: list[Targets]) -> Tensor:
    found: dict[int, Tensor] = {}
    for batch in downstream.batches(examples):
        metrics = downstream.compare([examples[i] for i in batch], [states[i] for i in batch], None)
        found.update(zip(batch, metrics, strict=True))
    return torch.stack([found[i] for i in range(len(examples))])


def divergences(
    downstream: DownstreamModel, examples: list[Example], states: list[Targets], step: int, grad_scale: float
) -> Tensor:
    """[B], differentiable. Each batch's backward pass runs at once, so only one batch's activations are ever held."""
    found: dict[int, Tensor] = {}
    for batch in downstream.batches(examples):
        leaves = [{name: x.detach().requires_grad_() for name, x in states[i].items()} for i in batch]
        values = downstream.compare([examples[i] for i in batch], leaves, step)[:, 0]
        with torch.autocast(values.device.type, enabled=False):  # the downstream model may be in another type
            (
                values.sum() * grad_scale
            ).backward()  # scaled, or 16-bit gradients would vanish inside the downstream model
        for i, value, own in zip(batch, values.detach(), leaves, strict=True):
            gradients = [torch.zeros_like(x) if x.grad is None else x.grad / grad_scale for x in own.values()]
            found[i] = _WithGradients.apply(value, gradients, *states[i].values())
    return torch.stack([found[i] for i in range(len(examples))])


class _WithGradients(torch.autograd.Function):
    """A value whose gradients with respect to some tensors are already known."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(incoming * gradient for gradient in context.gradients)
