"""Finding special tokens in text, and checking those that the recipe lets the data write."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from stillhouse.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the texts that fits."""
    longest_first = sorted(filter(None, set(texts)), key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # (?!) never matches


def require_added(tokens: list[str], tokenizer: PreTrainedTokenizerFast) -> None:
    added = {token.content for token in tokenizer.added_tokens_decoder.values()}
    for token in tokens:
        if token not in added:
            raise UserError(
                f"data.own_tokens: {token!r} is not one of the tokenizer's added tokens; "
                "add it with `tokenizer.add_tokens`, and name the saved tokenizer in model.tokenizer"
            )
