"""Whether the student reads the teacher's ids as they are, or through a bridge to its own tokenizer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stillhouse.errors import UserError
from stillhouse.models import loading
from stillhouse.models.modeling_stillhouse import Bridge
from stillhouse.tasks import student
from stillhouse.tasks.distill_hidden.recipe import DistillHiddenRecipe

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast


def bridge_for(
    recipe: DistillHiddenRecipe, teachers: PreTrainedTokenizerFast | None, config: PreTrainedConfig
) -> Bridge | None:
    own = student.own_tokenizer(recipe) if teachers else None
    if not (own and teachers and student.vocabulary_difference(teachers, own)):
        return None
    # RoBERTa's config counts two positions that it cannot use, and its tokenizer knows that.
    context = min(loading.context_length(config) or own.model_max_length, own.model_max_length)
    return Bridge(teachers.backend_tokenizer.to_str(), own.backend_tokenizer.to_str(), min(context, 2**20))


def refuse_foreign_ids(recipe: DistillHiddenRecipe) -> None:
    """Pretrained weights know only the ids of the tokenizer that they came with."""
    spec = recipe.model
    if not (spec.name and spec.tokenizer) or recipe.adapter.train_student:
        return
    original = student.own_tokenizer(recipe.updated({"model.tokenizer": None}))
    if original and (difference := student.vocabulary_difference(student.own_tokenizer(recipe), original)):
        raise UserError(
            f"model.tokenizer has another vocabulary than {spec.name} was trained on ({difference}); "
            "remove it, and the student will read the teacher's text through its own tokenizer"
        )
