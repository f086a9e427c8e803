"""Loading tokenizers, and turning prompts into ids."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from stillhouse.errors import UserError
from stillhouse.models import own_code
from stillhouse.models.refusing import refusing

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

CHARACTERS_A_TOKEN = 64  # at the very most, in a text of thousands of tokens
CLOCK = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")  # how a chat template learns the date


def load_tokenizer(
    place: Path,
    special_tokens: Mapping[Literal["bos", "eos", "pad"], str] | None = None,
    trust_remote_code: bool = False,
    config: PreTrainedConfig | None = None,
) -> PreTrainedTokenizerFast:
    """`config` is that of a model in the same folder, for one that transformers cannot load by itself."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    has_config = any((place / name).exists() for name in ("tokenizer_config.json", "config.json"))
    with refusing(f"{place}: cannot load the tokenizer"), own_code.naming_it(place):
        if has_config:
            tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=trust_remote_code, config=config)
        else:
            file = place if place.is_file() else place / "tokenizer.json"
            tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file))
        # A saved tokenizer.json may carry padding and truncation, which its backend would apply without being asked.
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.decode(tokenizer("a").input_ids)  # some settings are first read here
    for role, token in (special_tokens or {}).items():
        if token not in tokenizer.get_vocab():
            raise UserError(f"model.special_tokens.{role}: {token!r} is not in the tokenizer's vocabulary")
        tokenizer.add_special_tokens({f"{role}_token": token})
    return tokenizer


def reads_the_clock(tokenizer: PreTrainedTokenizerFast) -> bool:
    found = tokenizer.chat_template or ""
    return any(map(CLOCK.search, found.values() if isinstance(found, dict) else [found]))


def on_day(template: str, day: str | None) -> str:
    """The chat template as it reads on that day. It is rewritten, since transformers lets no function be passed in."""
    if not day or day == "auto":
        return template
    return CLOCK.sub(lambda call: json.dumps(date.fromisoformat(day).strftime(call["format"])), template)


def filler_id(tokenizer: PreTrainedTokenizerFast) -> int:
    """The id for padding, and for an empty prompt that would otherwise have no token."""
    ids = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.bos_token_id)
    return next((i for i in ids if i is not None), 0)


def enough_of(text: str, tokens: int) -> str:
    """A beginning of the text that has far more than this many tokens. Tokenising takes 200 bytes a character."""
    return text[: max(CHARACTERS_A_TOKEN * tokens, 2**16)]


@dataclass
class PromptFormat:
    """How a text becomes the teacher's input. The cache and the exported encoder both go through this."""

    tokenizer: PreTrainedTokenizerFast
    template: str | None
    max_len: int
    padding: str
    day: str | None = None

    @property
    def pad_id(self) -> int:
        return filler_id(self.tokenizer)

    @property
    def pad_is_end(self) -> bool:
        """Whether a text ends in that token even without padding."""
        ((ids, _, _),) = replace(self, padding="none")(["a"])
        return ids[-1] == self.pad_id

    def __call__(self, texts: list[str]) -> list[tuple[list[int], int, bool]]:
        """For each text: its ids, the number of masked padding tokens at their end, and whether it was truncated."""
        texts = [self._wrap(enough_of(text, self.max_len)) for text in texts]
        special = self.template != "chat"  # a chat template adds the special tokens itself
        self.tokenizer.truncation_side = "right"
        results = []
        for text, ids in zip(texts, self.tokenizer(texts, add_special_tokens=special).input_ids, strict=True):
            was_cut = len(ids) > self.max_len
            if was_cut:  # the tokenizer truncates, because it keeps a closing token such as T5's </s>
                ids = self.tokenizer(
                    text, add_special_tokens=special, truncation=True, max_length=self.max_len
                ).input_ids
                self.tokenizer.backend_tokenizer.no_truncation()  # or the setting would be saved with the tokenizer
            ids = ids or [self.pad_id]
            extra = 0 if self.padding == "none" else self.max_len - len(ids)
            padded = ids + [self.pad_id] * extra
            masked = extra if self.padding == "masked" else 0
            results.append((padded, masked, was_cut))
        return results

    def _wrap(self, text: str) -> str:
        if self.template == "chat":
            if not self.tokenizer.chat_template:
                raise UserError("data.template is `chat`, but the teacher's tokenizer has no chat template")
            turn, source = {"role": "user", "content": text}, on_day(self.tokenizer.get_chat_template(), self.day)
            return self.tokenizer.apply_chat_template(
                [turn], chat_template=source, tokenize=False, add_generation_prompt=True
            )
        if self.template:
            placeholder = "{prompt}" if "{prompt}" in self.template else "{}"
            return self.template.replace(placeholder, text)
        return text
