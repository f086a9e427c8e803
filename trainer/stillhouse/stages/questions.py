"""The prompts that a model will answer, split and stored before it is asked."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from stillhouse.corpus.chat import presets
from stillhouse.corpus.chat.checks import Columns
from stillhouse.corpus.chat.questions import READERS_ROOM, RECORD, UNREAD, Written, question_entries, room_after
from stillhouse.corpus.held_out import HeldOut, refuse_ignored_splits
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.store import open_store
from stillhouse.models import loading
from stillhouse.recipe.roles import CHATS, cache_settings
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.begun import Begun
from stillhouse.stages.dates import fit_date
from stillhouse.stages.first_model import config_of, first_reader, fit_max_len, open_tokenizer


@dataclass(frozen=True)
class Prompt:
    chat: Written  # it ends with the user's turn, unless it is held out and came with an answer
    record: Columns
    other_columns: Columns  # those of the record that are not in the chat
    place: str  # its file and line
    readers_room: int | None  # the most tokens that its answer can have, if they are not the answerer's own

    @property
    def has_answer(self) -> bool:
        return self.chat["messages"][-1]["role"] == "assistant"

    @property
    def asked(self) -> Written:
        return self.chat | {"messages": self.chat["messages"][:-1]} if self.has_answer else self.chat

    @property
    def question(self) -> str:
        return self.asked["messages"][-1]["content"]


class Prompts:
    """A server's tokenizer is not known, so there the student's stands in for it."""

    def __init__(self, recipe: Recipe, begun: Begun) -> None:
        assert recipe.answers
        refuse_ignored_splits(recipe.data)
        self.recipe, self.settings = fit_date(fit_max_len(recipe)), recipe.answers
        data, trained_on = self.recipe.data, first_reader(recipe)
        asked = trained_on if recipe.teacher.is_served else recipe.answerer
        context = asked.name and loading.context_length(config_of(asked))
        self.max_len = min(data.max_len, context or data.max_len)
        self.tokenizer, self.tokenizer_fingerprint = open_tokenizer(recipe, asked)
        if not recipe.teacher.is_served:
            presets.require_read(self.settings, self.tokenizer)
        self.readers_tokenizer, readers_fingerprint = self.tokenizer, self.tokenizer_fingerprint
        if trained_on.name and trained_on != asked:
            self.readers_tokenizer, readers_fingerprint = open_tokenizer(recipe, trained_on)
        other = (self.readers_tokenizer, data.max_len) if readers_fingerprint != self.tokenizer_fingerprint else None

        # The prompts are split before they are answered, so that the same ones are held out whatever the answers are.
        data = data.model_copy(update={"max_len": self.max_len})
        reader = Reader(data, documents=False)
        entries = partial(question_entries, tokenizer=self.tokenizer, other=other, system=self.settings.system)
        identity = {"reading": "questions", "sources": reader.fingerprint(), "tokenizer": self.tokenizer_fingerprint}
        identity |= cache_settings(data, CHATS) | ({"reader": f"{readers_fingerprint}-{other[1]}"} if other else {})
        identity |= {} if begun.is_from_before_additions and not self.settings.check else {"with": "records"}
        self.store = open_store(Path(recipe.cache_dir), identity, reader, data, entries)
        self.rows: list[int] = np.union1d(self.store.rows["train"], self.store.rows["val"]).tolist()

    def __getitem__(self, row: int) -> Prompt:
        example = self.store.example(row)
        chat = json.loads(example.text)
        record, unread, room = chat.pop(RECORD, {}), chat.pop(UNREAD, []), chat.pop(READERS_ROOM, None)
        if self.recipe.teacher.is_served:
            room = room_after(len(example.ids), self.max_len)
        return Prompt(chat, record, {name: record[name] for name in unread}, example.source, room)

    @property
    def scored_rows(self) -> list[int]:
        """Those that the student is validated on."""
        return self.store.rows["train" if isinstance(self.recipe.data, HeldOut) else "val"].tolist()

    def size(self, row: int) -> int:
        return int(self.store.index["size"][row])

    def room(self, row: int) -> int:
        """The most tokens of this prompt's answer."""
        return min(self.settings.max_tokens, room_after(self.size(row), self.max_len))
