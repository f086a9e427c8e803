"""Chats and plain text as examples for fine-tuning."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from stillhouse.corpus.chat.chat_tokens import ChatEncoder, Rendered
from stillhouse.corpus.chat.chats import Chat, parse_record
from stillhouse.corpus.prompts import batched
from stillhouse.corpus.readers.records import Reader, Record
from stillhouse.corpus.store import Entry
from stillhouse.corpus.text.documents import DocumentEncoder
from stillhouse.errors import BadRecord
from stillhouse.recipe.data import Data
from stillhouse.recipe.source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Tokens = tuple[list[int], np.ndarray]  # ids and loss weights, both [L]
# Gives each id's replacement in a trimmed vocabulary, which may be several ids.
Remap = Callable[[list[int]], list[list[int]]]


class SupervisedEntries:
    def __init__(
        self, reader: Reader, data: Data, tokenizer: PreTrainedTokenizerFast, remap: Remap | None = None
    ) -> None:
        self.reader, self.data, self.remap = reader, data, remap
        self.chats, self.documents = ChatEncoder(tokenizer, reader.counts), DocumentEncoder(tokenizer)
        self._unfinished: list[int] = []  # ids left over from the previous piece of a long document

    def __iter__(self) -> Iterator[Entry]:
        for index in range(len(self.reader.sources)):
            for batch in batched(self.reader.read(index, self._render), 256):
                chats = iter(self.chats.encode([item[1] for _, item in batch if not isinstance(item, str)]))
                texts = iter(self.documents.encode([(record, item) for record, item in batch if isinstance(item, str)]))
                for record, item in batch:
                    try:
                        if isinstance(item, str):
                            examples = self._text(record, next(texts))
                        else:
                            examples = self._chat(item[0], next(chats))
                    except BadRecord as error:
                        self.reader.reject(record, error)
                        continue
                    for ids, weights in examples:
                        yield Entry(ids, weights, source=index, file=record.file, line=record.line)

    def _render(self, record: Record, source: Source) -> tuple[Chat, Rendered] | str:
        item = parse_record(record, source)
        return item if isinstance(item, str) else (item, self.chats.render(item))

    def _chat(self, chat: Chat, tokens: Tokens) -> list[Tokens]:
        counts = self.reader.counts
        ids, weights = self._remapped(tokens)
        if len(ids) > self.data.max_len:
            shorter = self._cut(chat) if self.data.overlong == "cut" else None
            if not shorter:
                counts["chats over max_len skipped"] += 1
                counts["tokens in them"] += len(ids)
                return []
            counts["chats cut at a turn"] += 1
            ids, weights = shorter
        if not weights.any():
            counts["chats with no trained turn skipped"] += 1
            return []
        return [(ids, weights)]

    def _cut(self, chat: Chat) -> Tokens | None:
        """The longest prefix of the chat that fits in max_len and ends on a trained turn."""
        best = None
        for end, weight in enumerate(chat.weights, 1):
            if not weight:
                continue
            prefix = replace(chat, messages=chat.messages[:end], weights=chat.weights[:end])
            rendered = self.chats.render(prefix, count=False)
            tokens = self._remapped(self.chats.encode([rendered])[0])
            if len(tokens[0]) > self.data.max_len:
                break
            best = tokens
        return best

    def _text(self, record: Record, ids: list[int]) -> list[Tokens]:
        """Cuts plain text into examples of up to max_len tokens, in which all but the first token are trained."""
        remapped, _ = self._remapped((ids, np.ones(len(ids))))
        ids = self._unfinished + remapped
        chunks = [ids[i : i + self.data.max_len] for i in range(0, len(ids), self.data.max_len)]
        self._unfinished = chunks.pop() if record.more and chunks else []
        if len(chunks) > 1 and len(chunks[-1]) == 1:  # a lone EOS needs a token to be predicted from
            chunks[-1].insert(0, chunks[-2].pop())
        if not ids:
            self.reader.counts["empty texts skipped"] += 1
        return [(chunk, (np.arange(len(chunk)) > 0).astype(np.float32)) for chunk in chunks if len(chunk) > 1]

    def _remapped(self, tokens: Tokens) -> Tokens:
        if not self.remap:
            return tokens
        ids, weights = tokens
        pieces = self.remap(ids)
        new_ids = [i for piece in pieces for i in piece]
        return new_ids, np.repeat(weights, [len(piece) for piece in pieces])
