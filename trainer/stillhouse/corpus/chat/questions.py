"""Prompts that wait for an answer, as entries of a token store."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stillhouse.corpus.chat.chat_tokens import ChatEncoder
from stillhouse.corpus.chat.chats import Chat, parse_prompt
from stillhouse.corpus.chat.messages import Message
from stillhouse.corpus.held_out import HeldOut
from stillhouse.corpus.readers.records import Reader, Record
from stillhouse.corpus.store import Entry
from stillhouse.recipe.data import Data
from stillhouse.recipe.source import Source

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# An answer's text may split into a few more tokens than were drawn, and the template adds its ending.
MARGIN = 8
READERS_ROOM = "readers_room"  # in a stored chat: the most tokens of another tokenizer that its answer can have
RECORD, UNREAD = "record", "unread"  # in a stored chat: all of its record, and the keys that the chat is not made of
Written = dict[str, Any]  # a chat in OpenAI's form


def room_after(prompt_tokens: int, max_len: int) -> int:
    """The most tokens that an answer can have."""
    return max_len - prompt_tokens - MARGIN


def cut_to(text: str, tokens: int, tokenizer: PreTrainedTokenizerFast) -> str:
    """The text's beginning, of at most so many tokens."""
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return text[: offsets[tokens][0]] if len(offsets) > tokens else text


def question_entries(
    reader: Reader,
    data: Data,
    tokenizer: PreTrainedTokenizerFast,
    other: tuple[PreTrainedTokenizerFast, int] | None,
    system: str | None,
) -> Iterator[Entry]:
    """An entry's ids are what the model reads before it answers, and its text is the chat as JSON.

    A chat's own last answer is left out, unless the chat is held out.
    `other` is the tokenizer and max_len of the model that will read the answered chats, if its tokenizer is another.
    Stored answers are then found by its ids.
    """
    encoder, counts = ChatEncoder(tokenizer, data), reader.counts
    other_encoder = ChatEncoder(other[0], data) if other else None
    ignored = {name.strip().lower() for name in data.ignore_keys}

    def parse(record: Record, source: Source) -> Entry | None:
        chat = parse_prompt(record, source, ignored)
        prompts, last = chat.prompts, chat.messages[-1]  # the split does not depend on `system`
        if not any(message["content"].strip() for message in _asked(chat)):
            counts["empty prompts skipped"] += 1
            return None
        if system and chat.messages[0]["role"] != "system":
            first = {"role": "system", "content": system}
            chat = replace(chat, messages=[first, *chat.messages], weights=[0.0, *chat.weights])
        asked = _asked(chat)
        ids = encoder.question(asked, chat.tools)
        key_ids = other_encoder.question(asked, chat.tools) if other_encoder else ids
        readers_room = room_after(len(key_ids or ()), other[1] if other else data.max_len)
        if ids is None or key_ids is None or min(room_after(len(ids), data.max_len), readers_room) < 1:
            counts["prompts skipped, which leave no room for an answer in max_len"] += 1
            return None
        is_answered = last["role"] == "assistant" and bool(last["content"].strip() or "tool_calls" in last)
        if is_answered and not isinstance(data, HeldOut):
            counts["records whose own last answer is replaced"] += 1
        keeps_answer = is_answered and isinstance(data, HeldOut)
        written = _written(chat if keeps_answer else Chat(asked, [0.0] * len(asked), chat.tools))
        written |= {READERS_ROOM: readers_room} if other else {}
        written |= {UNREAD: record.fields.unread(), RECORD: dict(dict.items(record.fields))}  # a look is no reading
        return Entry(ids, text=json.dumps(written, ensure_ascii=False, default=str), key_ids=key_ids, prompts=prompts)

    for index in range(len(reader.sources)):
        for record, entry in reader.read(index, parse):
            if entry:
                yield replace(entry, source=index, file=record.file, line=record.line)


def _asked(chat: Chat) -> list[Message]:
    return chat.messages[:-1] if chat.messages[-1]["role"] == "assistant" else chat.messages


def _written(chat: Chat) -> Written:
    messages = [written_message(message, weight) for message, weight in zip(chat.messages, chat.weights, strict=True)]
    if chat.is_cut:
        messages[-1]["finish_reason"] = "length"
    return {"messages": messages} | ({"tools": chat.tools} if chat.tools else {})


def written_message(message: Message, weight: float = 1.0) -> Message:
    written = dict(message)
    if "tool_calls" in message:
        written["tool_calls"] = [_call(**call) for call in message["tool_calls"]]
    if weight != (message["role"] == "assistant"):
        written["weight"] = weight or 0
    return written


def _call(function: dict[str, Any], arguments_text: str | None = None, **others: Any) -> dict[str, Any]:
    arguments = arguments_text or json.dumps(function["arguments"], ensure_ascii=False)
    return others | {"function": function | {"arguments": arguments}}
