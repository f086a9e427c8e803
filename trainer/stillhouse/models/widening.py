"""Running a frozen fp16 model whose activations are too large for fp16, as Gemma 3's are.

The activations are held in fp32. The weights and the matrix products stay in fp16, so it needs no second copy of the
model, and keeps the card's fast kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

if TYPE_CHECKING:
    from transformers import PreTrainedModel

LARGEST = 2.0**15  # half of fp16's range


@contextmanager
def fp32_activations(model: PreTrainedModel) -> Iterator[None]:
    with _Widening(), ExitStack() as undo:
        undo.callback(model.set_experts_implementation, model.get_experts_implementation())
        model.set_experts_implementation("eager")  # the others have products of their own, in fp16
        for layer in model.modules():
            if getattr(layer, "compute_dtype", None) == torch.float16:  # bitsandbytes has its own product
                undo.callback(setattr, layer, "compute_dtype", torch.float16)
                layer.compute_dtype = torch.float32
        yield


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding:
            return func(*args, **kwargs).float()
        if func is F.linear and args[1].dtype == torch.float16:
            return _scaled_linear(*args, **kwargs)
        if any(isinstance(x, Tensor) and x.dtype == torch.float32 for x in args):
            first = args[0] if func.__name__.endswith("_") else _widened(args[0])  # that one may be written to
            args, kwargs = (first, *map(_widened, args[1:])), {name: _widened(x) for name, x in kwargs.items()}
        return func(*args, **kwargs)


def _widened(x: object) -> object:
    return x.float() if isinstance(x, Tensor) and x.dtype == torch.float16 else x


def _scaled_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """No output is larger than the norm of its input times that of its row, so a token scaled by those fits."""
    x, gain = x.float(), weight.norm(dim=1).amax().float().clamp(min=1)
    scale = (x.norm(dim=-1, keepdim=True) * gain / LARGEST).clamp(min=1)
    y = F.linear((x / scale).half(), weight) * scale
    return y if bias is None else y.add_(bias)
