"""What the recipes of all language-model tasks have in common."""

from typing import Any

from stillhouse.recipe.schema import Recipe


class LanguageRecipe(Recipe):
    DEFAULTS = {"train.epochs": 2.0}

    def defaults(self) -> dict[str, Any]:
        """Pretrained weights take smaller steps than random ones."""
        if not self.model.name:
            return super().defaults()
        return super().defaults() | {"optim.lr": 3e-4 if self.model.lora else 5e-5}
