"""The memory that a forward pass will need, found by running it on the meta device, where nothing is computed."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that the tensors which `run` makes take at one time."""
    with torch.no_grad(), _Counting() as counting:
        run()
    return counting.peak


class _Counting(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_function__(self, func: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None) -> Any:
        inputs = _on_meta([*args, *(kwargs or {}).values()])
        if inputs and func is Tensor.__bool__:  # as when a model asks whether it can do without a mask
            return False
        if func.__name__ == "scaled_dot_product_attention":  # a device's fused kernel stores no scores
            result = torch.empty_like(inputs[0])
        else:
            result = func(*args, **kwargs or {})
        given = [tensor.untyped_storage() for tensor in inputs]
        for storage in (tensor.untyped_storage() for tensor in _on_meta([result])):
            if not any(storage is other for other in given):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _on_meta(values: list[Any]) -> list[Tensor]:
    flat = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
    return [x for x in flat if isinstance(x, Tensor) and x.is_meta]
