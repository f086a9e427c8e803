"""Choosing a precision, and fp16's loss scale."""

from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def native_precision(device: torch.device) -> str:
    if device.type == "cuda":
        # Not is_bf16_supported(), which counts emulation and says yes on an RTX 2060.
        capability = torch.cuda.get_device_capability(device)
        return "bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


class LossScale:
    """fp16's loss scale. GradScaler does not drive DeepSpeed, so this serves both.

    A step that overflows is run again at half the scale, until it fits. The scale doubles after a quiet stretch.
    """

    GROWTH_INTERVAL = 1000

    def __init__(self, precision: str, initial: float) -> None:
        self.enabled = precision == "fp16"
        self.value = initial if self.enabled else 1.0
        self.quiet_steps = 0
        self.proven = False  # whether a step has fitted yet

    def attempts(self) -> list[float]:
        """The scales at which to try the next step, in order."""
        scales = [self.value]
        while scales[-1] > 1:
            scales.append(max(scales[-1] / 2, 1.0))
        return scales

    def update(self, fitted: float) -> None:
        """Takes the scale at which a step had a finite gradient."""
        if not self.enabled:
            return
        if fitted < self.value:
            # The first step finds the level. A later outlier moves it one notch, as the way back up is long.
            self.value = max(fitted, self.value / 2) if self.proven else fitted
            self.quiet_steps = 0
        else:
            self.quiet_steps += 1
        if self.quiet_steps == self.GROWTH_INTERVAL:
            self.value, self.quiet_steps = self.value * 2, 0
        self.proven = True

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.enabled and state["enabled"]:
            vars(self).update(state)
