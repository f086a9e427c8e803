"""What all tasks do alike with the model that they train."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from stillhouse.corpus.examples import Corpus
from stillhouse.engine.precision import DTYPES
from stillhouse.errors import UserError
from stillhouse.models import fingerprints, loading, locate
from stillhouse.recipe.model import Model
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.first_model import config_of, open_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast


def require_model(recipe: Recipe) -> None:
    if not (recipe.model.name or recipe.model.config or recipe.teacher.pipeline):
        raise UserError(
            "model is missing; set model.name to a hub id or a folder, or model.config to start from random weights"
        )


def own_tokenizer(recipe: Recipe) -> PreTrainedTokenizerFast | None:
    """The student's, or None if it has none."""
    spec = recipe.model
    if spec.name:
        locate.fetch_model(spec, weights=False)
    return open_tokenizer(recipe, spec)[0] if spec.tokenizer or locate.find_tokenizer(spec) else None


def file_fingerprints(spec: Model) -> dict[str, str | None]:
    """It downloads the weights if need be. A model that starts from random ones has none."""
    if not spec.name:
        return {"model": None, "code": None}
    folder = locate.fetch_model(spec)
    return {"model": fingerprints.of_weights(folder), "code": fingerprints.of_additions(folder, spec)}


def refuse_adapter(spec: Model) -> None:
    """transformers would put it on the model, freeze all else, and save only the adapter."""
    if (config := locate.fetch_model(spec, weights=False) / locate.ADAPTER_CONFIG).is_file():
        raise UserError(
            f"{spec.name} has a PEFT adapter beside its weights ({config.name}); merge it into them and name the "
            "result, or move the adapter's files away to train the model without it"
        )


def require_weights(spec: Model, fingerprint: str | None) -> None:
    if spec.name:
        fingerprints.require_weights(locate.fetch_model(spec), fingerprint)


def student_config(recipe: Recipe, tokenizer: PreTrainedTokenizerFast, vocabulary: int) -> PreTrainedConfig:
    """The tokenizer and the vocabulary's size matter only to a model that starts from random weights."""
    require_model(recipe)
    if recipe.model.config is not None:
        return loading.new_config(recipe.model.config, tokenizer, vocabulary, recipe.data.max_len)
    refuse_adapter(recipe.model)
    config = config_of(recipe.model)
    if loading.is_quantized(config) and recipe.trains_student and not recipe.model.lora:
        raise UserError(
            f"the weights of {recipe.model.name} are already quantized, so they cannot be trained; "
            "add model.lora.rank=16, or name the original model"
        )
    return config


def ordinary_tokens(tokenizer: PreTrainedTokenizerFast) -> dict[str, int]:
    """The vocabulary without added tokens, in which models of one family differ."""
    added = tokenizer.added_tokens_decoder
    return {token: i for token, i in tokenizer.get_vocab().items() if i not in added}


def vocabulary_difference(teacher: PreTrainedTokenizerFast, student: PreTrainedTokenizerFast) -> str | None:
    ours = student.get_vocab()
    wrong = [(i, token) for token, i in ordinary_tokens(teacher).items() if ours.get(token) != i]
    return f"{len(wrong):,} tokens differ; the teacher's id {min(wrong)[0]} is {min(wrong)[1]!r}" if wrong else None


def check_context(corpus: Corpus, config: PreTrainedConfig) -> None:
    if (context := loading.context_length(config)) and corpus.longest > context:
        raise UserError(
            f"the longest example has {corpus.longest} tokens, and the model reads at most {context}; "
            "lower data.max_len"
        )


def weights_dtype(recipe: Recipe, trained: bool) -> torch.dtype:
    """Weights that are trained start from exact fp32 values, and frozen ones need only the training precision."""
    return torch.float32 if trained else DTYPES[recipe.train.precision]
