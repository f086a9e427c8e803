"""`trim-vocab`: a model and its tokenizer, cut down to a recipe's data."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse import console
from stillhouse.corpus.readers.files import open_text
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models import loading, locate
from stillhouse.models.older_keys import add_older_keys
from stillhouse.models.vocab.trim import Bpe, configured_ids, trim_model
from stillhouse.models.vocab.vocab_map import FILE_NAME
from stillhouse.recipe.roles import CHATS, PROMPTS
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.answers import answered
from stillhouse.stages.first_model import open_tokenizer
from stillhouse.stages.tokens import tokenise
from stillhouse.tasks import student

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

ANY_LENGTH = 2**24


def trim_vocab(recipe: Recipe, folder: Path, size: int | None, keep: Path | None) -> None:
    spec = recipe.model
    if not spec.name or spec.vocab_map or recipe.data_kind == PROMPTS:
        raise UserError(
            "trim-vocab needs a language model's recipe (sft, pretrain or distill_logits) "
            "with model.name and no model.vocab_map"
        )
    if not recipe.data.sources:
        raise UserError("trim-vocab reads the data, so it needs data.sources")
    storage.require_empty(folder, "--to")
    student.refuse_adapter(spec)
    tokenizer = open_tokenizer(recipe, spec)[0]
    bpe, wanted = Bpe(tokenizer), _kept_by_request(tokenizer, keep)
    used = _count_tokens(recipe, tokenizer)

    model = loading.load_causal_lm(locate.fetch_model(spec), spec.model_copy(update={"quantize": None}), "auto")
    rows, before = len(model.get_input_embeddings().weight), model.num_parameters()
    wanted |= {i for _, _, ids in configured_ids(model) for i in ids if 0 <= i < len(tokenizer)}
    kept = bpe.choose(used, wanted, size)
    old_to_new = {old: new for new, old in enumerate(kept)}
    trim_model(model, {old: new for old, new in old_to_new.items() if old < rows})
    with storage.atomic(folder.resolve(), folder=True) as draft:
        model.save_pretrained(draft)
        bpe.save(old_to_new, draft)
        storage.write_json(draft / FILE_NAME, old_to_new)
        add_older_keys(draft)

    if dropped := used.keys() - old_to_new.keys():
        console.warn(
            f"--size drops {len(dropped):,} tokens that the data uses; their text now splits into smaller pieces"
        )
    console.say(
        f"Kept {len(kept):,} of {len(tokenizer):,} tokens, and {model.num_parameters():,} of {before:,} parameters"
    )
    console.say(str(folder))


def _count_tokens(recipe: Recipe, tokenizer: PreTrainedTokenizerFast) -> Counter[int]:
    """Over all the data, whatever this recipe would skip or hold out."""
    whole = answered(recipe).updated({"data.limit": None, "data.val_size": None})
    if recipe.data_kind == CHATS:
        whole = whole.updated({"data.max_len": ANY_LENGTH, "data.val_size": 0})
    tokens = tokenise(whole)
    if tokens.tokenizer and (difference := student.vocabulary_difference(tokens.tokenizer, tokenizer)):
        raise UserError(
            f"trim-vocab counts the teacher's tokens here, but the student has another vocabulary ({difference}); "
            "give it a recipe with task: sft and the same data"
        )
    used = Counter(i for text in recipe.data.probes.values() for i in tokenizer(text).input_ids)
    for part in tokens.corpus.splits.values():
        for i in range(len(part)):
            used.update(part[i].ids.tolist())
    return used


def _kept_by_request(tokenizer: PreTrainedTokenizerFast, path: Path | None) -> set[int]:
    """A line is a token as the vocabulary spells it, or text whose tokens are kept, with and without a space first."""
    if not path:
        return set()
    if not path.is_file():
        raise UserError(f"--keep: {path} does not exist")
    vocab = tokenizer.get_vocab()
    with open_text(path) as file:
        lines = [line.rstrip("\n") for line in file if line.strip()]
    try:
        spelled = {
            i
            for line in lines
            for text in (line, f" {line}")
            for i in tokenizer(text, add_special_tokens=False).input_ids
        }
    except TypeError:
        raise UserError(f"--keep: {path} is not UTF-8 text; save it as UTF-8") from None
    return spelled | {vocab[line] for line in lines if line in vocab}
