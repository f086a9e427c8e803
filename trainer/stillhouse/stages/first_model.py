"""The model that first reads the data: its config, its tokenizer, and the limits that they set."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse.corpus.chat.presets import add_presets
from stillhouse.corpus.chat.template import choose_template
from stillhouse.corpus.examples import Corpus
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models import fingerprints, loading, locate
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe.model import Model, Pretrained
from stillhouse.recipe.roles import CHATS
from stillhouse.recipe.schema import Recipe
from stillhouse.targets.pipeline.parts import teacher_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

KnownTokenizer = tuple["PreTrainedTokenizerFast", str]  # a tokenizer and its fingerprint


def first_reader(recipe: Recipe) -> Pretrained:
    """The model whose tokenizer and context the data has to suit."""
    return teacher_model(recipe.teacher) if recipe.distils else recipe.model


def config_of(spec: Pretrained) -> PreTrainedConfig:
    return loading.load_config(locate.fetch_model(spec, weights=False), spec)


def open_tokenizer(recipe: Recipe, spec: Pretrained, place: Path | None = None) -> KnownTokenizer:
    """The tokenizer as the recipe sets it up, and its fingerprint."""
    place = place or locate.fetch_tokenizer(spec)
    special = spec.special_tokens if isinstance(spec, Model) else {}
    tokenizer = load_tokenizer(place, special, spec.trust_remote_code)
    if recipe.data_kind == CHATS:
        choose_template(tokenizer, recipe.data.chat_template)
    if recipe.answers:
        add_presets(tokenizer, recipe.answers)
    inputs = [fingerprints.of_tokenizer(place), special, tokenizer.chat_template]
    code = fingerprints.of_tokenizer_code(place, spec)
    return tokenizer, storage.fingerprint([*inputs, code] if code else inputs)


def fit_max_len(recipe: Recipe) -> Recipe:
    """The default shrinks to the model's context. A longer one that the user gave is refused."""
    spec, settings = first_reader(recipe), recipe.model.config or {}
    if spec.name:
        context = loading.context_length(config_of(spec))
    else:
        context = settings.get("max_position_embeddings") or settings.get("n_positions")
    if not context or recipe.data.max_len <= context:
        return recipe
    if recipe.given("data.max_len"):
        raise UserError(
            f"data.max_len is {recipe.data.max_len}, "
            f"but {spec.name or 'the model'} reads at most {context} tokens; lower it"
        )
    return recipe.updated({"data.max_len": context})


def check_ids(corpus: Corpus, config: PreTrainedConfig, whose: str) -> None:
    """Refuses ids beyond the embedding. `largest_id` is only a bound, so the examples have the last word."""
    if corpus.largest_id < (rows := config.get_text_config().vocab_size):
        return
    for example in (part[i] for part in corpus.splits.values() for i in range(len(part))):
        if (largest := int(example.ids.max())) >= rows:
            raise UserError(
                f"{example.source}: token id {largest} is beyond the {rows:,} rows of {whose}'s embedding; "
                "the tokenizer is another model's, vocab_size is too small, "
                "or a trimmed model lacks its right model.vocab_map"
            )
