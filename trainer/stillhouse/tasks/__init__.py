"""What is trained: a task turns a recipe into examples, a module with a loss, validation figures and an export."""

import torch

from stillhouse.recipe import Recipe
from stillhouse.tasks.base import Task
from stillhouse.tasks.causal_lm import CausalLm
from stillhouse.tasks.distill_hidden import DistillHidden
from stillhouse.tasks.distill_logits import DistillLogits
from stillhouse.tasks.kept import Kept


def make_task(recipe: Recipe, device: torch.device, kept: Kept | None = None) -> Task:
    if recipe.task == "distill_hidden":
        return DistillHidden(recipe, device, kept)
    return DistillLogits(recipe, device, kept) if recipe.task == "distill_logits" else CausalLm(recipe, device, kept)
