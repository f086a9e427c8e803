"""What the tokens stage gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stillhouse.corpus.examples import Corpus
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.store import TokenStore
from stillhouse.recipe.schema import Recipe
from stillhouse.targets.description import Description

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclass(frozen=True)
class Tokens:
    recipe: Recipe  # with `data.max_len` fitted to the model
    folder: Path
    corpus: Corpus
    tokenizer: PreTrainedTokenizerFast  # None for token files that came without one
    tokenizer_fingerprint: str | None = None  # None for ready-made token files, and so is the reader
    reader: Reader | None = None
    store: TokenStore | None = None  # None for text
    teacher: Description | None = None
    prompts: dict[str, Any] = field(default_factory=dict)  # what an encoder must know of them, beside the recipe
