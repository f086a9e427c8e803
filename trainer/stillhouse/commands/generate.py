"""`generate`: only the answers to the prompts."""

from pathlib import Path

from stillhouse import console
from stillhouse.engine import process
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.answers import AnswerJob
from stillhouse.stages.order import pinned


def generate(recipe: Recipe) -> None:
    if not recipe.answers or not recipe.data.sources:
        raise UserError("generate needs prompts in data.sources, and answers.by=teacher or answers.by=student")
    ranks = Ranks()
    ranks.check_shared(Path(recipe.cache_dir))
    with process.settings(recipe.train, ranks.device):
        console.say(str(AnswerJob(pinned(recipe, ranks)).write(ranks.device)))
