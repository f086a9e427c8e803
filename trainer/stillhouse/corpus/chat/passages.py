"""Finds where a chat's texts lie in what a template has made of them.

Templates seldom mark their turns, and some rewrite earlier ones. So the chat is rendered a second time, with a numbered
mark inside each text. Where that is the real rendering but for the marks, they give every position at once.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from stillhouse.corpus.chat.chats import Chat
from stillhouse.corpus.chat.markers import common_start
from stillhouse.corpus.chat.messages import Message
from stillhouse.corpus.chat.template import Template

THINKING_ENDS = "</think>"
TAG = re.compile(r"<[^<>\s]{1,40}>")
NUMBER_WIDTH = 9


class Kind(Enum):
    TEXT = auto()
    REASONING = auto()
    NAME = auto()  # of a called function
    ARGUMENT = auto()


@dataclass
class Passage:
    """One of a chat's texts, and the characters of the rendering that show it."""

    turn: int
    kind: Kind
    text: str
    path: tuple[Any, ...]  # the keys that lead from the message to the string that holds the text
    offset: int = 0  # of the text in that string
    start: int = -1  # stays negative if the template drops the text
    end: int = -1

    @property
    def is_shown(self) -> bool:
        return self.start >= 0

    @property
    def anchor(self) -> int:
        """Where the mark goes: at the end, but before closing tags and spaces, which templates look for and strip."""
        end = without_spaces = len(self.text.rstrip())
        while end:
            opening = self.text.rfind("<", max(end - 42, 0), end)
            if self.text[end - 1].isspace():
                end -= 1
            elif opening >= 0 and TAG.fullmatch(self.text, opening, end):
                end = opening
            else:
                return end
        return without_spaces


def locate(chat: Chat, text: str, template: Template) -> list[Passage]:
    """All of the chat's texts that are not blank, with their places in `text`, which is the chat as rendered."""
    passages = [found for turn, message in enumerate(chat.messages) for found in _passages_of(turn, message)]
    passages = [passage for passage in passages if passage.text.strip()]
    prefix = "9135702468"  # digits survive JSON and changes of case; as only the first is a 9, marks cannot overlap
    while prefix in text:
        prefix += str(text.count(prefix) % 9)
    _place(passages, chat, text, template, prefix)
    return passages


def _passages_of(turn: int, message: Message) -> Iterator[Passage]:
    yield Passage(turn, Kind.REASONING, message.get("reasoning_content", ""), ("reasoning_content",))
    content, answer_starts = message["content"], 0
    if message["role"] == "assistant" and THINKING_ENDS in content:
        answer_starts = content.rindex(THINKING_ENDS) + len(THINKING_ENDS)
        if TAG.sub("", content[:answer_starts]).strip():
            yield Passage(turn, Kind.REASONING, content[:answer_starts], ("content",))
        elif not content[answer_starts:].strip() and "tool_calls" not in message:  # an empty block is all there is
            yield Passage(turn, Kind.TEXT, content, ("content",))
    yield Passage(turn, Kind.TEXT, content[answer_starts:], ("content",), answer_starts)
    for number, call in enumerate(message.get("tool_calls", [])):
        path, arguments = ("tool_calls", number, "function"), call["function"]["arguments"]
        yield Passage(turn, Kind.NAME, call["function"]["name"], (*path, "name"))
        if isinstance(arguments, str):
            yield Passage(turn, Kind.ARGUMENT, arguments, (*path, "arguments"))
        elif isinstance(arguments, dict):
            texts = {name: value for name, value in arguments.items() if isinstance(value, str)}
            for name, value in texts.items():
                yield Passage(turn, Kind.ARGUMENT, value, (*path, "arguments", name))


def _place(passages: list[Passage], chat: Chat, text: str, template: Template, prefix: str) -> None:
    """Sets the passages' `start` and `end`. If marks change more than themselves, each half is tried apart."""
    messages = list(chat.messages)
    for number, passage in reversed(list(enumerate(passages))):  # backwards, as two may share a string
        mark = f"{prefix}{number:0{NUMBER_WIDTH}d}"
        at = passage.offset + passage.anchor
        messages[passage.turn] = _with_mark(messages[passage.turn], passage.path, at, mark)
    marked = template.attempt(messages, chat.tools)
    pieces = re.split(rf"{prefix}(\d{{{NUMBER_WIDTH}}})", marked)
    stretches, numbers = pieces[::2], pieces[1::2]

    if "".join(stretches) == text:
        position = 0
        for stretch, digits in zip(stretches, numbers, strict=False):
            position += len(stretch)
            if not passages[int(digits)].is_shown:  # a result may repeat the name of its call
                _extend(passages[int(digits)], text, position)
    elif len(passages) > 1:
        middle = len(passages) // 2
        _place(passages[:middle], chat, text, template, prefix)
        _place(passages[middle:], chat, text, template, prefix)
    elif numbers:
        _extend(passages[0], text, len(common_start(text, stretches[0])))


def _with_mark(value: Any, path: tuple[Any, ...], at: int, mark: str) -> Any:
    """A copy of `value`, with the mark inserted into the string that `path` leads to."""
    if not path:
        return value[:at] + mark + value[at:]
    copy = value.copy()
    copy[path[0]] = _with_mark(value[path[0]], path[1:], at, mark)
    return copy


def _extend(passage: Passage, text: str, position: int) -> None:
    """From the place of its mark, a passage reaches both ways for as long as the rendering agrees with it."""
    anchor = passage.anchor
    before, after = passage.text[:anchor], passage.text[anchor:]
    shown_before = text[max(position - len(before), 0) : position]
    passage.start = position - len(common_start(before[::-1], shown_before[::-1]))
    passage.end = position + len(common_start(after, text[position : position + len(after)]))
