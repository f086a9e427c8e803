"""The stages in their order: answers, tokens, and the teacher's targets."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from stillhouse.corpus.readers.hub import with_commits
from stillhouse.engine.ranks import Ranks
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.answers import find_exam, write_answers
from stillhouse.stages.begun import AFRESH, Begun
from stillhouse.stages.default_student import with_a_student
from stillhouse.stages.prepared import Prepared
from stillhouse.stages.targets import find_targets, write_targets
from stillhouse.stages.tokens import prepare_tokens


def pinned(recipe: Recipe, ranks: Ranks | None = None) -> Recipe:
    """The recipe with each hub data set at one commit, the same on all `ranks`, and with its student.

    Every stage must get it so.
    """
    data = with_commits(recipe.data, Path(recipe.cache_dir))
    return with_a_student(recipe).updated({"data": ranks.gather(data)[0] if ranks else data})


def prepare(
    recipe: Recipe,
    device: torch.device,
    begun: Begun = AFRESH,
    before_teacher: Callable[[Prepared], None] = lambda tokenised: None,
) -> Prepared:
    """Runs the stages that are missing. `before_teacher` may refuse the job, before hours are spent on its targets."""
    prepared = find_cached(recipe, begun) or _run_stages(recipe, device, begun, before_teacher)
    return replace(prepared, exam=find_exam(recipe, begun))


def _run_stages(
    recipe: Recipe, device: torch.device, begun: Begun, before_teacher: Callable[[Prepared], None]
) -> Prepared:
    write_answers(recipe, device, begun)
    tokens = prepare_tokens(recipe, begun)
    tokenised = Prepared.from_tokens(tokens, begun)
    if not recipe.distils:
        return tokenised
    before_teacher(tokenised)
    return Prepared.from_cache(recipe, write_targets(tokens, device, begun), begun)


def find_cached(recipe: Recipe, begun: Begun = AFRESH) -> Prepared | None:
    """From a finished teacher cache, which needs none of the stages before it."""
    cache = find_targets(recipe, begun) if recipe.distils else None
    return None if cache is None else Prepared.from_cache(recipe, cache, begun)
