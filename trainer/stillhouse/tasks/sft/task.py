"""The class behind `task: sft`."""

from stillhouse.tasks.causal_lm import CausalLm
from stillhouse.tasks.sft.recipe import RECIPE


class Sft(CausalLm):
    """Next-token prediction on chats, with a weight per token."""

    Recipe = RECIPE


TASK = Sft
