"""Whether a step is taken, and how far it is clipped. It is decided on the device, so the update waits for nothing."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

NORM_EPSILON = 1e-6


class Decided(NamedTuple):
    """A verdict on the host."""

    skip: bool
    divisor: float
    is_clipped: bool
    figures: Tensor


class Verdict:
    """`skip` and `divisor` are fp32 scalars on the device. The gradient is to be divided by `divisor`."""

    def __init__(self, loss: Tensor, norm: Tensor, scale: float, clip: float, limit: float, figures: Tensor) -> None:
        """The gradient is `scale` times one whose norm is `norm`. That is skipped above `limit`, and cut to `clip`.

        `figures` go to the host in the same copy.
        """
        excess = ((norm + NORM_EPSILON) / clip).clamp(min=1)
        is_sound = (loss + norm).isfinite() & (norm <= limit)
        decisions = torch.stack([~is_sound, excess * scale, excess > 1])
        self.skip, self.divisor, _ = decisions.float()
        self._shape = figures.shape
        self._copy = torch.cat([decisions, figures.flatten()]).to("cpu", non_blocking=True)
        self._arrival = torch.cuda.Event() if figures.is_cuda else None
        if self._arrival:
            self._arrival.record()

    @cached_property
    def on_host(self) -> Decided:
        """It waits for the gradient, and not for an update that was started since."""
        if self._arrival:
            self._arrival.synchronize()
        skip, divisor, is_clipped = self._copy[:3].tolist()
        return Decided(bool(skip), divisor, bool(is_clipped and not skip), self._copy[3:].view(self._shape))
