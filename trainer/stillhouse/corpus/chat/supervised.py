"""Chats and plain text as examples for fine-tuning."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from stillhouse.corpus.chat.chat_tokens import ChatEncoder, Rendered
from stillhouse.corpus.chat.chats import Chat, parse_record
from stillhouse.corpus.prompts import batched
from stillhouse.corpus.readers.records import Reader, Record
from stillhouse.corpus.store import Entry
from stillhouse.corpus.text.documents import DocumentEncoder
from stillhouse.errors import BadRecord
from stillhouse.recipe.schema import Data

Tokens = tuple[list[int], np.ndarray]
# Gives each id's replacement in a trimmed vocabulary, which may be several ids.
Remap = Callable[[list[int]], list[list[int]]]


class SupervisedEntries:
    def __init__(self, reader: Reader, data: Data, tokenizer: Any, remap: Remap | None = None) -> None:
        self.reader, self.data, self.remap = reader, data, remap
        self.chats, self.documents = ChatEncoder(tokenizer, reader.counts), DocumentEncoder(tokenizer)
        self._unfinished: list[int] = []  # of a document that comes in pieces

    def __iter__(self) -> Iterator[Entry]:
        for index in range(len(self.reader.sources)):
            for batch in batched(self.reader.read(index, self._render), 256):
                chats = iter(self.chats.encode([item[1] for _, item in batch if not isinstance(item, str)]))
                texts = iter(self.documents.encode([(record, item) for record, item in batch if isinstance(item, str)]))
                for record, item in batch:
                    try:
                        examples = (
                            self._text(record, next(texts))
                            if isinstance(item, str)
                            else self._chat(item[0], next(chats))
                        )
                    except BadRecord as error:
                        self.reader.reject(record, error)
                        continue
                    for ids, weights in examples:
                        yield Entry(ids, weights, source=index, file=record.file, line=record.line)

    def _render(self, record: Record, source: Any) -> tuple[Chat, Rendered] | str:
        item = parse_record(record, source)
        return item if isinstance(item, str) else (item, self.chats.render(item))

    def _chat(self, chat: Chat, tokens: Tokens) -> list[Tokens]:
        counts = self.reader.counts
        ids, weights = self._remapped(tokens)
        if len(ids) > self.data.max_len:
            if not (self.data.overlong == "cut" and (shorter := self._cut(chat))):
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
        """The longest beginning that fits and ends on a trained turn."""
        best = None
        for end in (turn + 1 for turn, weight in enumerate(chat.weights) if weight):
            rendered = self.chats.render(
                replace(chat, messages=chat.messages[:end], weights=chat.weights[:end]), count=False
            )
            tokens = self._remapped(self.chats.encode([rendered])[0])
            if len(tokens[0]) > self.data.max_len:
                break
            best = tokens
        return best

    def _text(self, record: Record, ids: list[int]) -> list[Tokens]:
        ids = self._unfinished + self._remapped((ids, np.ones(len(ids))))[0]
        chunks = [ids[i : i + self.data.max_len] for i in range(0, len(ids), self.data.max_len)]
        self._unfinished = chunks.pop() if record.more and chunks else []
        if chunks and len(chunks[-1]) == 1 and len(chunks) > 1:  # a lone EOS needs a token to be predicted from
            chunks[-1].insert(0, chunks[-2].pop())
        if not ids:
            self.reader.counts["empty texts skipped"] += 1
        return [(chunk, (np.arange(len(chunk)) > 0).astype(np.float32)) for chunk in chunks if len(chunk) > 1]

    def _remapped(self, tokens: Tokens) -> Tokens:
        if not self.remap:
            return tokens
        pieces = self.remap(tokens[0])
        return [i for piece in pieces for i in piece], np.repeat(tokens[1], [len(piece) for piece in pieces])
