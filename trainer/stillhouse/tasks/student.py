"""What all tasks do alike with the model that they train."""

from typing import Any

import torch

from stillhouse.corpus.examples import Corpus
from stillhouse.engine.precision import DTYPES
from stillhouse.errors import UserError
from stillhouse.models import loading
from stillhouse.recipe import Recipe
from stillhouse.tasks.tokens import config_of


def student_config(recipe: Recipe, tokenizer: Any, vocabulary: int) -> Any:
    """The tokenizer and the vocabulary's size matter only to a model that starts from random weights."""
    if recipe.model.config is not None:
        return loading.new_config(recipe.model.config, tokenizer, vocabulary, recipe.data.max_len)
    config = config_of(recipe.model)
    if loading.is_quantized(config):
        _require_exportable(recipe)
    return config


def _require_exportable(recipe: Recipe) -> None:
    """Of a model whose weights are stored quantized, only a LoRA can be trained and exported."""
    stored = f"the weights of {recipe.model.name} are already quantized"
    if recipe.task == "distill_hidden":
        raise UserError(f"{stored}, and an encoder is exported with whole ones; name the original model")
    if not recipe.model.lora:
        raise UserError(f"{stored}, so they cannot be trained; add model.lora.rank=16, or name the original model")


def ordinary_tokens(tokenizer: Any) -> dict[str, int]:
    """The vocabulary without added tokens, in which models of one family differ."""
    added = tokenizer.added_tokens_decoder
    return {token: i for token, i in tokenizer.get_vocab().items() if i not in added}


def refuse_vocabulary(recipe: Recipe, detail: str) -> UserError:
    return UserError(
        "the student reads the teacher's token ids, "
        f"but {recipe.model.tokenizer or recipe.model.name} has another vocabulary "
        f"({detail}); choose a student of the teacher's family"
    )


def vocabulary_difference(teacher: Any, student: Any) -> str | None:
    ours = student.get_vocab()
    wrong = [(i, token) for token, i in ordinary_tokens(teacher).items() if ours.get(token) != i]
    return f"{len(wrong):,} tokens differ; the teacher's id {min(wrong)[0]} is {min(wrong)[1]!r}" if wrong else None


def check_context(corpus: Corpus, config: Any) -> None:
    if (context := loading.context_length(config)) and corpus.longest > context:
        raise UserError(
            f"the longest example has {corpus.longest} tokens, and the model reads at most {context}; "
            "lower data.max_len"
        )


def weights_dtype(recipe: Recipe, trained: bool) -> torch.dtype:
    """Weights that are trained start from exact fp32 values, and frozen ones need only the training precision."""
    return torch.float32 if trained else DTYPES[recipe.train.precision]
