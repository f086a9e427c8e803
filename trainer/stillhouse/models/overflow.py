"""Computing in fp32 the layers whose outputs are too large for fp16, such as the end of T5's feed-forward block.

transformers loads their weights in fp32. That is not enough in training: autocast and DeepSpeed both undo it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def keep_in_fp32(model: PreTrainedModel) -> None:
    """Changes the linear layers that the model's class names, in place. Call it after adding any LoRA."""
    names = model._keep_in_fp32_modules or ()
    for name, layer in model.named_modules():
        linear = getattr(layer, "base_layer", layer)
        if name.rpartition(".")[2] in names and isinstance(linear, nn.Linear):
            linear.forward = MethodType(_linear_in_fp32, linear)  # type: ignore[method-assign]
            layer.forward = MethodType(_without_autocast, layer.forward)  # `partial` would compile for each layer


def fits_fp16(model: nn.Module, run: Callable[[], object]) -> bool:
    """Whether all that its layers put out during `run` is within fp16's range."""
    fits = []

    def check(_: nn.Module, __: object, output: object) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            fits.append(bool(output.half().isfinite().all()))

    with ExitStack() as hooks, torch.no_grad():
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_hook(check))
        run()
    return all(fits)


def _linear_in_fp32(linear: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(x.float(), linear.weight.float(), None if linear.bias is None else linear.bias.float())


def _without_autocast(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return forward(x)
