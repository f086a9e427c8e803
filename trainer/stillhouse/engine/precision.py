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
    """Halves on overflow and doubles after a quiet stretch.

    GradScaler does not drive DeepSpeed, so this serves both.
    """

    GROWTH_INTERVAL = 1000

    def __init__(self, precision: str, initial: float) -> None:
        self.enabled = precision == "fp16"
        self.value = initial if self.enabled else 1.0
        self.quiet_steps = 0

    @property
    def can_shrink(self) -> bool:
        return self.enabled and self.value > 1

    def update(self, overflowed: bool) -> None:
        if not self.enabled:
            return
        self.quiet_steps = 0 if overflowed else self.quiet_steps + 1
        if overflowed:
            self.value = max(self.value / 2, 1.0)
        elif self.quiet_steps == self.GROWTH_INTERVAL:
            self.value, self.quiet_steps = self.value * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"enabled": self.enabled, "value": self.value, "quiet_steps": self.quiet_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.enabled and state["enabled"]:
            self.value, self.quiet_steps = state["value"], state["quiet_steps"]
