"""The class behind `task: pretrain`."""

from stillhouse.tasks.causal_lm import CausalLm
from stillhouse.tasks.pretrain.recipe import RECIPE


class Pretrain(CausalLm):
    """Next-token prediction on windows of text."""

    Recipe = RECIPE


TASK = Pretrain
