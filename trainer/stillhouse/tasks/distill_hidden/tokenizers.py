"""Whether the student reads the teacher's ids as they are, or through a bridge to its own tokenizer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stillhouse import console
from stillhouse.errors import UserError
from stillhouse.models import loading, locate
from stillhouse.models.modeling_stillhouse import Bridge
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.prepared import Prepared
from stillhouse.tasks import student
from stillhouse.tasks.distill_hidden.recipe import DistillHiddenRecipe
from stillhouse.tasks.inputs import OTHER_TOKENIZER, Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast


def other_tokenizer(recipe: Recipe, teachers: PreTrainedTokenizerFast | None) -> dict[str, Any] | None:
    """The student's tokenizer as a checkpoint keeps it, or None if the student can read the teacher's ids."""
    own = student.own_tokenizer(recipe) if teachers else None
    if not (own and teachers and student.vocabulary_difference(teachers, own)):
        return None
    return {"json": own.backend_tokenizer.to_str(), "max_length": own.model_max_length}


def bridge_for(recipe: Recipe, inputs: Inputs, config: PreTrainedConfig) -> Bridge | None:
    """A kept tokenizer comes before the one in the student's folder, which may have changed since."""
    is_saved = OTHER_TOKENIZER in inputs.targets
    own = inputs.targets[OTHER_TOKENIZER] if is_saved else other_tokenizer(recipe, inputs.tokenizer)
    if not own:
        return None
    # RoBERTa's config counts two positions that it cannot use, and its tokenizer knows that.
    context = min(loading.context_length(config) or own["max_length"], own["max_length"])
    return Bridge(inputs.tokenizer.backend_tokenizer.to_str(), own["json"], min(context, 2**20))


def refuse_foreign_ids(recipe: DistillHiddenRecipe) -> None:
    """Pretrained weights know only the ids of the tokenizer that they came with."""
    spec = recipe.model
    if not (spec.name and spec.tokenizer) or recipe.adapter.train_student is True:
        return
    original = student.own_tokenizer(recipe.updated({"model.tokenizer": None}))
    if original and (difference := student.vocabulary_difference(student.own_tokenizer(recipe), original)):
        raise UserError(
            f"model.tokenizer has another vocabulary than {spec.name} was trained on ({difference}); "
            "remove it, and the student will read the teacher's text through its own tokenizer"
        )


def guess_tokenizer(prepared: Prepared) -> PreTrainedTokenizerFast:
    """For a `.pt` cache that has none: the teacher's if it is on this disk, and else the student's."""
    teacher, cache = prepared.recipe.teacher, prepared.cache
    assert cache  # tokens that we made come with their tokenizer
    if place := locate.local_tokenizer(teacher):
        return load_tokenizer(place, trust_remote_code=teacher.trust_remote_code)
    if not (tokenizer := student.own_tokenizer(prepared.recipe)):
        raise UserError(f"neither {cache.folder} nor the student has a tokenizer; set model.tokenizer to the teacher's")
    example = cache[0]
    shared_ids = set(tokenizer(example.text).input_ids) & set(example.ids.tolist())
    if not shared_ids and not cache.meta["prompts"]["template"]:
        console.warn(
            f"{cache.folder} has no tokenizer, and the student's gives other ids for its first prompt; "
            "are they of one family?"
        )
    return tokenizer
