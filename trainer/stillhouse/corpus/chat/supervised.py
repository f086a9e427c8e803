"""Chats and plain text as examples for fine-tuning."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from stillhouse import console
from stillhouse.corpus.chat import spans
from stillhouse.corpus.chat.chat_tokens import GENERATED, TYPED_CONTROLS, ChatEncoder, Rendered
from stillhouse.corpus.chat.chats import Chat, parse_record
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
Item = tuple[Chat, Rendered] | str

BATCH_RECORDS, BATCH_CHARACTERS = 256, 2**19  # the most that is tokenised at once
CUTS_TRIED_IN_ORDER = 16
MOST_UNREAD_KEYS = 20
ADVICE = {
    spans.REASONING_STRIPPED: (
        "Many templates keep only the last answer's, and then each answer needs a record of its own. To train all of "
        "it, set data.reasoning=inline and data.chat_template=chatml"
    ),
    spans.TEXT_DROPPED: "To train it, set data.chat_template=chatml",
    spans.ARGUMENTS_DROPPED: "To keep them, set data.chat_template=chatml",
    spans.CONTEXT_DROPPED: "To keep it, set data.chat_template=chatml",
    spans.NO_STOP: (
        "The model learns to write on after them. End each record with its only trained turn, "
        "or set data.chat_template=chatml"
    ),
    TYPED_CONTROLS: "So no message can forge a turn. To train tokens of your own, list them in data.own_tokens",
}


class SupervisedEntries:
    def __init__(
        self, reader: Reader, data: Data, tokenizer: PreTrainedTokenizerFast, remap: Remap | None = None
    ) -> None:
        self.reader, self.data, self.remap = reader, data, remap
        self.documents = DocumentEncoder(tokenizer, data, reader.counts)
        self.chats = ChatEncoder(tokenizer, data)
        self._ignored = {name.strip().lower() for name in data.ignore_keys}
        self._unread: set[str] = set()  # the keys inside messages that have a count of their own
        self._unfinished: list[int] = []  # ids left over from the previous piece of a long document

    def __iter__(self) -> Iterator[Entry]:
        for index, record, chat, (ids, weights) in self.examples():
            prompts = chat.prompts if chat else ()
            yield Entry(ids, weights, source=index, file=record.file, line=record.line, prompts=prompts)
        for reason, advice in ADVICE.items():
            if count := self.reader.counts[reason]:
                console.warn(f"{count:,} {reason}. {advice}")

    def examples(self) -> Iterator[tuple[int, Record, Chat | None, Tokens]]:
        """Each example's source and record, the chat as far as it fits, and its tokens. Plain text has no chat."""
        for index in range(len(self.reader.sources)):
            for batch in _batches(self.reader.read(index, self._render)):
                chats = iter(self.chats.encode([item[1] for _, item in batch if not isinstance(item, str)]))
                texts = iter(self.documents.encode([(record, item) for record, item in batch if isinstance(item, str)]))
                for record, item in batch:
                    if isinstance(item, str):
                        yield from ((index, record, None, tokens) for tokens in self._text(record, next(texts)))
                        continue
                    try:
                        kept = self._chat(*item, next(chats))
                    except BadRecord as error:
                        self.reader.reject(record, error)
                        continue
                    if kept:
                        yield index, record, *kept

    def _render(self, record: Record, source: Source) -> Item:
        chat = parse_record(record, source, self._ignored)
        if isinstance(chat, str):
            return chat
        for name, count in chat.unread.items():
            if len(self._unread) < MOST_UNREAD_KEYS:
                self._unread.add(name)
            which = f"the unread key {name[:60]!r}" if name in self._unread else "further unread keys"
            self.reader.counts[f"messages with {which}"] += count
        generated = record.fields.get(GENERATED)
        return chat, (generated and self.chats.as_generated(chat, generated)) or self.chats.render(chat)

    def _chat(self, chat: Chat, rendered: Rendered, tokens: Tokens) -> tuple[Chat, Tokens] | None:
        counts = self.reader.counts
        ids, weights = self._remapped(tokens)
        if rendered.is_far_too_long or len(ids) > self.data.max_len:
            shorter = self._cut(chat) if self.data.overlong == "cut" else None
            if not shorter:
                counts["chats over max_len skipped"] += 1
                counts["tokens in them"] += len(ids)
                if rendered.is_far_too_long:
                    counts["characters in those too long to count their tokens"] += len(rendered.text)
                return None
            counts["chats cut at a turn"] += 1
            chat, rendered, (ids, weights) = shorter
        counts.update(rendered.counts)
        if not weights.any():
            counts["chats with no trained turn skipped"] += 1
            return None
        return chat, (ids, weights)

    def _cut(self, chat: Chat) -> tuple[Chat, Rendered, Tokens] | None:
        """The longest prefix of the chat that fits in max_len and ends on a trained turn."""
        ends = [end for end, weight in enumerate(chat.weights, 1) if weight]
        best = None
        low, high = 0, len(ends)  # the prefixes before `low` fit, and those from `high` on do not
        while low < high:
            # Most cuts are early. For the others, the step doubles until it passes the cut, and then halves.
            tried = low if low < CUTS_TRIED_IN_ORDER else min(2 * low, (low + high) // 2)
            end = ends[tried]
            prefix = replace(chat, messages=chat.messages[:end], weights=chat.weights[:end])
            prefix.is_cut = chat.is_cut and end == len(chat.messages)
            rendered = self.chats.render(prefix)
            tokens = self._remapped(self.chats.encode([rendered])[0])
            if rendered.is_far_too_long or len(tokens[0]) > self.data.max_len:
                high = tried
            else:
                best, low = (prefix, rendered, tokens), tried + 1
        return best

    def _text(self, record: Record, ids: list[int]) -> Iterable[Tokens]:
        """Cuts plain text into examples of up to max_len tokens, in which all but the first token are trained."""
        remapped, _ = self._remapped((ids, np.ones(len(ids))))
        ids = self._unfinished + remapped
        chunks = [ids[i : i + self.data.max_len] for i in range(0, len(ids), self.data.max_len)]
        self._unfinished = chunks.pop() if record.more and chunks else []
        if len(chunks) > 1 and len(chunks[-1]) == 1:  # a lone EOS needs a token to be predicted from
            chunks[-1].insert(0, chunks[-2].pop())
        if not ids:
            self.reader.counts["empty texts skipped"] += 1
        return ((chunk, (np.arange(len(chunk)) > 0).astype(np.float32)) for chunk in chunks if len(chunk) > 1)

    def _remapped(self, tokens: Tokens) -> Tokens:
        if not self.remap:
            return tokens
        ids, weights = tokens
        pieces = self.remap(ids)
        new_ids = [i for piece in pieces for i in piece]
        return new_ids, np.repeat(weights, [len(piece) for piece in pieces])


def _batches(items: Iterator[tuple[Record, Item]]) -> Iterator[list[tuple[Record, Item]]]:
    batch, characters = [], 0
    for record, item in items:
        batch.append((record, item))
        characters += len(item if isinstance(item, str) else item[1].text)
        if len(batch) == BATCH_RECORDS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
