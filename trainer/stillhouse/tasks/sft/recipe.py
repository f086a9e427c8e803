"""`sft` has no keys of its own."""

from stillhouse.tasks.language_recipe import LanguageRecipe

RECIPE = LanguageRecipe
