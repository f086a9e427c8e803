"""The learning rate of each part of a stand-in, as a share of `optim.lr`."""

import math

from torch import Tensor, nn

from stillhouse.tasks.distill_hidden.recipe import DistillHiddenRecipe

LINEAR = 0.1  # the linear maps start at their optimum, and the MLP's learning rate would shake them out of it
NEIGHBOURS = 5.0  # their weights are that much larger than those of a linear layer
USUAL_SIZE = 1 / 32  # the root mean square of most models' matrices; T5's range from that to twenty times as much


def lr_scales(recipe: DistillHiddenRecipe, student: nn.Module) -> dict[str, float]:
    """By the beginning of a parameter's name. The first that matches holds."""
    scales = {"adapter.linear": LINEAR, "pooler.linear": LINEAR, "adapter.neighbours": NEIGHBOURS}
    scale = recipe.adapter.student_lr_scale
    if recipe.trains_only_layers:
        scales |= {f"student.{name}": scale * _size(weight) for name, weight in student.named_parameters()}
    return scales | {"student.": scale}


def _size(weight: Tensor) -> float:
    """In units of the usual size. It is a power of two, so that the optimizer has few groups."""
    size = float(weight.detach().norm()) / math.sqrt(weight.numel()) / USUAL_SIZE
    return 2.0 ** round(math.log2(max(size, 1 / 4)))
