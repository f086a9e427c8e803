"""The defaults and needs of `pretrain`."""

from stillhouse.recipe.roles import TEXT
from stillhouse.tasks.language_recipe import LanguageRecipe


class PretrainRecipe(LanguageRecipe):
    DEFAULTS = {
        "data.max_len": 256,
        "train.epochs": 1.0,
        "optim.lr": 2e-3,
        "optim.warmup_steps": 50,
        "optim.weight_decay": 0.1,
    }

    @property
    def data_kind(self) -> str:
        return TEXT


RECIPE = PretrainRecipe
