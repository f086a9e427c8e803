"""Choosing the back end that the launch asks for."""

from torch import nn
from torch.optim import Optimizer

from stillhouse.engine.backends.plain import Backend
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.recipe.schema import Recipe


def make_backend(module: nn.Module, optimizers: list[Optimizer], recipe: Recipe, ranks: Ranks) -> Backend:
    if not ranks.deepspeed:
        return Backend(module, optimizers, recipe, ranks)
    from stillhouse.engine.backends.zero import ZeroBackend

    return ZeroBackend(module, optimizers, recipe, ranks)


def require_backend_support(ranks: Ranks, quantized: bool) -> None:
    if ranks.deepspeed and quantized:
        raise UserError("DeepSpeed recasts every weight, and these are quantized; launch with single_gpu or multi_gpu")
