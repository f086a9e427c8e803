"""An RMSNorm that keeps only its input for the backward pass, and returns one 16-bit output.

Under autocast, transformers' RMSNorm saves a second fp32 tensor, and each linear layer after it saves its own copy.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.models.kernels.head import computing_dtype


class LeanNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = weight, eps

    def forward(self, x: Tensor) -> Tensor:
        return _Normalise.apply(x, self.weight, self.variance_epsilon)


def use_lean_norms(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if _is_plain_rms_norm(module):
            model.set_submodule(name, LeanNorm(module.weight, module.variance_epsilon))


def _is_plain_rms_norm(module: Any) -> bool:
    """Tests the module's output, since each model has its own class, and some centre, gate or add 1 to the weight."""
    if not hasattr(module, "variance_epsilon") or len(inspect.signature(module.forward).parameters) != 1:
        return False
    if [(name, weight.ndim) for name, weight in module.named_parameters()] != [("weight", 1)]:
        return False
    weight = torch.linspace(0.5, 2, len(module.weight))
    x = (weight - 1)[None, None]
    found = torch.func.functional_call(module, {"weight": weight}, x)
    return torch.allclose(found, F.rms_norm(x, weight.shape, weight, module.variance_epsilon), atol=1e-5)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        factor = torch.add(torch.tensor(eps), length.square_(), alpha=1 / len(weight)).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return torch.mul(x * factor, weight, out=torch.empty_like(x, dtype=computing_dtype(weight)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, factor = (saved.float() for saved in ctx.saved_tensors)
        products = grad * x
        grad_weight = products.flatten(0, -2).T @ factor.flatten() if ctx.needs_input_grad[1] else None
        along_x = (products @ weight)[..., None] * factor.square()
        return (grad * weight).addcmul_(x, along_x, value=-1 / len(weight)).mul_(factor), grad_weight, None
