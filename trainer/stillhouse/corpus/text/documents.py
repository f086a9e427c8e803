"""Plain text as token ids, each document between one BOS and one EOS."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from threading import Lock
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from stillhouse.corpus.readers.records import Record
from stillhouse.corpus.text.special_tokens import any_of, require_added
from stillhouse.recipe.data import Data

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SPELLED = "special tokens in plain texts encoded as text (data.formatted=true or data.own_tokens keeps them)"
FORMATTED = "texts taken as already formatted, with their special tokens (data.formatted=false spells them out)"
LONG_TEXT = 2**18  # characters; the tokenizer takes 200 bytes for each, so a longer text goes through it in pieces
CONTEXT = 64  # characters of the previous piece that are tokenised with a piece


class DocumentEncoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, data: Data | None = None, counts: Counter[str] | None = None
    ) -> None:
        data = data or Data()
        require_added(data.own_tokens, tokenizer)
        self.formatted = data.formatted
        self.counts = Counter() if counts is None else counts
        self._counting = Lock()  # sources are encoded in threads
        self.bos = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        self.eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.bos_text, self.eos_text = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._adds_bos = tokenizer("a").input_ids[:1] == self.bos

        special = [token for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._controls = tuple(token.content for token in special if token.content not in data.own_tokens)
        self._frames = tuple(token for token in self._controls if token != tokenizer.unk_token)
        self._any_control = any_of(self._controls)
        self._any_added = any_of(token.content for token in tokenizer.added_tokens_decoder.values())
        self.keeping = tokenizer.backend_tokenizer
        self.spelling = _spelling_tokenizer(self.keeping, data.own_tokens)

    def encode(self, pieces: list[tuple[Record, str]]) -> list[list[int]]:
        """Tokenises documents, or pieces of long ones, in parallel. An empty document gets no ids."""
        texts = [self._bare(record, text) for record, text in pieces]
        formatted = [self._is_formatted(*piece, bare) for piece, bare in zip(pieces, texts, strict=True)]
        # Most texts are short, whole and plain, and those are encoded together.
        usual = {
            number: text
            for number, ((record, _), text) in enumerate(zip(pieces, texts, strict=True))
            if len(text) <= LONG_TEXT and not record.before and not formatted[number]
        }
        encodings = self.spelling.encode_batch_fast(list(usual.values()), add_special_tokens=False)
        encoded = dict(zip(usual, encodings, strict=True))

        results: list[list[int]] = []
        for number, (record, written) in enumerate(pieces):
            text = texts[number]
            if formatted[number]:
                results.append(self._as_written(record, written))
            elif record.before or record.more or (text and not text.isspace()):
                ids = encoded[number].ids if number in encoded else self._in_pieces(self.spelling, text, record.before)
                results.append(self._framed(record, ids, self.bos, self.eos))
            else:
                results.append([])
        return results

    def _bare(self, record: Record, text: str) -> str:
        """The text without a BOS or EOS of its own."""
        if not record.more and self.eos_text and text.rstrip().endswith(self.eos_text):
            text = text.rstrip().removesuffix(self.eos_text)
        return text if record.before else text.removeprefix(self.bos_text)

    def _is_formatted(self, record: Record, written: str, bare: str) -> bool:
        """Whether the text has special tokens inside it that are meant as tokens. Either way they are counted."""
        inside = sum(1 for _ in self._any_control.finditer(bare))
        if not inside:
            return False
        if self.formatted == "auto":
            # Prose mentions a special token in passing, and a formatted text is framed by them. The pieces of a
            # long file are encoded apart, so they could not agree on which it is.
            is_whole = not (record.before or record.more)
            stripped = written.strip()
            is_formatted = is_whole and (stripped.startswith(self._frames) or stripped.endswith(self._frames))
        else:
            is_formatted = self.formatted
        with self._counting:
            if not is_formatted:
                self.counts[SPELLED] += inside
            elif self.formatted == "auto":
                self.counts[FORMATTED] += 1
        return is_formatted

    def _as_written(self, record: Record, text: str) -> list[int]:
        """The tokenizer's own ids. They get only the BOS and the EOS that the text lacks."""
        has_bos = bool(self.bos_text) and text.startswith(self.bos_text)
        opens_itself = has_bos or (text.startswith(self._controls) and not self._adds_bos)
        has_eos = text.rstrip().endswith(self.eos_text)
        ids = self._in_pieces(self.keeping, text, record.before)
        return self._framed(record, ids, [] if opens_itself else self.bos, [] if has_eos else self.eos)

    @staticmethod
    def _framed(record: Record, ids: list[int], bos: list[int], eos: list[int]) -> list[int]:
        if not record.before:
            ids[:0] = bos
        if not record.more:
            ids += eos
        return ids

    def _in_pieces(self, backend: Tokenizer, text: str, before: str) -> list[int]:
        ids: list[int] = []
        shared: dict[int, int] = {}  # millions of ids take a fifth of the memory if equal ones are one object
        for piece in self._pieces(text):
            ids += [shared.setdefault(i, i) for i in _continuing(backend, before, piece)]
            before = piece[-CONTEXT:]
        return ids

    def _pieces(self, text: str) -> Iterator[str]:
        """Cuts between a word and a space, where tokenizers split anyway, and never inside an added token."""
        start = 0
        while len(text) - start > LONG_TEXT:
            window = text[start : start + LONG_TEXT // 2]
            boundary = re.match(r"(?s).*\w(?= \w)", window) or re.match(r"(?s).*\w(?=\W)", window)
            cut = start + (boundary.end() if boundary else len(window))
            for token in self._any_added.finditer(text, max(cut - CONTEXT, start), cut + CONTEXT):
                if token.start() < cut < token.end():
                    cut = token.end()
            yield text[start:cut]
            start = cut
        yield text[start:]


def _continuing(backend: Tokenizer, before: str, text: str) -> list[int]:
    """Tokenizers treat the start of a text specially, so a piece is encoded behind the end of the previous one."""
    context, both = backend.encode_batch_fast([before, before + text], add_special_tokens=False)
    ids = both.ids
    if ids[: len(context)] == context.ids:
        return ids[len(context) :]
    return backend.encode(text, add_special_tokens=False).ids  # a token spans the cut, and neither side may lose it


def _spelling_tokenizer(backend: Tokenizer, own_tokens: list[str]) -> Tokenizer:
    """A copy that reads special tokens as text, so that an EOS in a document does not end it early."""
    description = json.loads(backend.to_str())
    for token in description["added_tokens"]:
        if token["content"] in own_tokens:
            token["special"] = False
    copy = Tokenizer.from_str(json.dumps(description))
    copy.encode_special_tokens = True
    return copy
