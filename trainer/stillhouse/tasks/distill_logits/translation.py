"""A teacher's example as a student of another family reads it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import chain, compress, groupby, repeat

import numpy as np

from stillhouse.corpus.chat.chat_tokens import ChatEncoder
from stillhouse.corpus.chat.chats import Chat
from stillhouse.corpus.chat.supervised import Tokens
from stillhouse.corpus.text.documents import DocumentEncoder
from stillhouse.recipe.data import Data
from stillhouse.tasks.distill_logits.alignment import Side, align

# `partner` is the row of the teacher's targets that predicts the same text as this token, or -1.
TOKEN = np.dtype([("id", "<u4"), ("weight", "<f4"), ("partner", "<i4")])
Span = tuple[slice, slice, list[str]]  # of the teacher's tokens and of the student's, and the texts that it holds


class Translator:
    """Its methods give an array of TOKEN."""

    def __init__(self, teacher: Side, student: Side, data: Data, chats: bool) -> None:
        self.teacher, self.student = teacher, student
        self.counts: Counter[str] = Counter()  # of whatever is unusual in the student's rendering
        self._documents = DocumentEncoder(student.tokenizer, data)
        if chats:  # the teacher's tokens have decided what fits
            self._chats = ChatEncoder(student.tokenizer, data.model_copy(update={"max_len": 2**31}))

    def chat(self, chat: Chat, theirs: Tokens) -> np.ndarray:
        """Renders the chat with the student's template, and aligns each trained turn."""
        rendered = self._chats.render(chat)
        self.counts.update(rendered.counts)
        ids, weights = self._chats.encode([rendered])[0]
        trained = compress(chat.messages, chat.weights)
        parts = chain(([turn.get("reasoning_content", ""), turn["content"]] for turn in trained), repeat([]))
        return self._aligned(theirs, (ids, weights), zip(_runs(theirs[1]), _runs(weights), parts, strict=False))

    def text(self, theirs: Tokens) -> np.ndarray:
        """Encodes each document in the teacher's ids again, with the student's own tokens between documents."""
        documents, their_ids = self._documents, theirs[0]
        ids: list[int] = []
        spans: list[Span] = []
        place = 0
        for is_control, run in groupby(their_ids, self.teacher.is_control):
            members = list(run)
            if is_control and not ids:
                ids += documents.bos or documents.eos
            elif is_control:
                is_last = place + len(members) == len(their_ids)
                ids += documents.eos if is_last else documents.eos + documents.bos
            else:
                text = b"".join(self.teacher.bytes[i] for i in members).decode(errors="ignore")
                own = documents.spelling.encode(text, add_special_tokens=False).ids
                # Each span includes the token that ends its document.
                spans.append((slice(place, place + len(members) + 1), slice(len(ids), len(ids) + len(own) + 1), []))
                ids += own
            place += len(members)
        return self._aligned(theirs, (ids, (np.arange(len(ids)) > 0).astype(np.float32)), spans)

    def _aligned(self, theirs: Tokens, ours: Tokens, spans: Iterable[Span]) -> np.ndarray:
        tokens = np.zeros(len(ours[0]), TOKEN)
        tokens["id"], tokens["weight"], tokens["partner"] = *ours, -1
        is_target = theirs[1] != 0
        rows = np.where(is_target, is_target.cumsum() - 1, -1)
        for their_span, our_span, parts in spans:
            pairs = align(self.teacher.pieces(theirs[0][their_span]), self.student.pieces(ours[0][our_span]), parts)
            tokens["partner"][our_span][list(pairs)] = rows[their_span][list(pairs.values())]
        return tokens


def _runs(weights: np.ndarray) -> list[slice]:
    """The stretches of trained tokens."""
    edges = np.flatnonzero(np.diff(weights != 0, prepend=False, append=False)).tolist()
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
