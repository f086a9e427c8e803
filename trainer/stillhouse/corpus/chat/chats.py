"""Reads the common formats of chat data into one `Chat`."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from stillhouse.corpus.chat import meaning
from stillhouse.corpus.chat.messages import (
    REASONING,
    VERDICTS,
    Message,
    Turn,
    is_empty,
    listed,
    read_function,
    read_turn,
    structured,
)
from stillhouse.corpus.readers.meaning import refuse_other_meanings
from stillhouse.corpus.readers.records import Record, column, lower_keys, only_text, text_of
from stillhouse.corpus.readers.values import truth
from stillhouse.errors import BadRecord
from stillhouse.recipe.source import Source

CONVERSATIONS = ("messages", "conversations", "conversation")
ANSWERS = ("completion", "output", "response")
QUESTIONS = ("prompt", "question", "text")


@dataclass
class Chat:
    messages: list[Message]  # as `apply_chat_template` takes them
    weights: list[float]  # one per message
    tools: list[dict[str, Any]] = field(default_factory=list)
    unread: Counter[str] = field(default_factory=Counter)  # how many messages have each key that has no effect
    is_cut: bool = False  # whether a limit on tokens ended the last answer

    @property
    def prompts(self) -> list[str]:
        """Each of the user's messages, and then all that the model is told, as one text."""
        told = [message for message in self.messages if message["role"] != "assistant"]
        questions = [message["content"].strip() for message in told if message["role"] == "user"]
        return [*questions, "\n".join(message["content"].strip() for message in told)]


def parse_record(record: Record, source: Source, ignored: Collection[str] = ()) -> Chat | str:
    """Reads a record as a chat or as plain text, from the columns that the recipe names, or else by its keys.

    The keys in `ignored` count as absent, in the record and in its turns.
    """
    return _Parser(record, ignored, needs_answer=True).parse(source)


def parse_prompt(record: Record, source: Source, ignored: Collection[str] = ()) -> Chat:
    """Reads a record as a chat whose last answer may be empty or missing. A plain text is the user's message."""
    chat = _Parser(record, ignored, needs_answer=False).parse(source)
    return Chat([{"role": "user", "content": chat}], [0.0]) if isinstance(chat, str) else chat


class _Parser:
    def __init__(self, record: Record, ignored: Collection[str], needs_answer: bool) -> None:
        self.record, self.ignored, self.needs_answer = record, ignored, needs_answer
        # The reader notes each key that is looked up in the record as read. This copy is for looking without reading.
        self.fields = {name: value for name, value in dict.items(record.fields) if name not in ignored}

    def parse(self, source: Source) -> Chat | str:
        for name in self.ignored:
            self.record.fields.get(name)  # the user knows of it, so it need not be named as unread
        named = {role: column(self.record, name) for role, name in source.columns.items()}
        if "text" in named and len(named) == 1:
            return text_of(named["text"], "text")
        turns = self._named_turns(named) if named else self._found_turns()
        columns = {name.lower() for name in source.columns.values()}
        others = {name: value for name, value in self.fields.items() if name not in columns}
        meaning.refuse_media(others)
        meaning.refuse_nested_input({} if named else others)
        if not turns and self.needs_answer:
            return self._text()
        turns = turns or self._turns(only_text(self.record, source, QUESTIONS).strip(), "user")
        meaning.refuse_verdicts(others, has_named_columns=bool(named))
        for name in VERDICTS:
            if truth(others.get(name)):
                self._read(name)
        return self._chat(turns)

    def _read(self, name: str | None) -> Any:
        return self.record.fields[name] if name is not None and name in self.fields else None

    def _first(self, *names: str) -> str | None:
        """The first of these keys that has a value. Tables give every record every column, so others say nothing."""
        return next((name for name in names if self.fields.get(name) is not None), None)

    def _text(self) -> str:
        if not self._first("text"):
            present = [name for name, value in self.fields.items() if value is not None]
            raise BadRecord(
                f"a record with {', '.join(present) or 'nothing'} is no shape that we know (messages, conversations, "
                "instruction and output, prompt and completion or chosen, question and answer, text). "
                "Name its columns in the source, as in `columns: {prompt: NAME, completion: NAME}`"
            )
        meaning.refuse_lone_turn(self.fields)
        refuse_other_meanings(self.record.fields, "text", is_prompt=False)
        return text_of(self._read("text"), "text")

    def _named_turns(self, named: dict[Any, object]) -> list[Turn]:
        if "messages" in named:
            turns = self._conversation(named["messages"])
            if "completion" in named:
                return self._answered(turns, named["completion"])
            return self._with_chosen(turns)
        prompt = named["prompt"] if "prompt" in named else column(self.record, "prompt")
        if not self.needs_answer and "completion" not in {*named, *self.fields}:
            return self._turns(prompt, "user")
        completion = named["completion"] if "completion" in named else column(self.record, "completion")
        return self._answered(self._turns(prompt, "user"), completion)

    def _found_turns(self) -> list[Turn]:
        """The record's turns, or none if it is no chat."""
        if name := self._first(*CONVERSATIONS):
            turns = self._conversation(self._read(name))
            answer = self._first(*ANSWERS)
            if answer and self.fields[answer] and turns[-1].message["role"] != "assistant":
                turns = self._answered(turns, self._read(answer))
            return self._with_chosen(turns)

        answer = next((name for name in ("output", "response") if name in self.fields), None)
        if self._first("instruction") and (answer or self._has_chosen() or not self.needs_answer):
            parts = (text_of(self._read(name), name) for name in ("instruction", "input", "context"))
            question = "\n\n".join(filter(None, parts))
            return self._history() + self._exchange(question, answer)
        if self._first("prompt") and ("completion" in self.fields or not self.needs_answer):
            return self._exchange(self._read("prompt"), "completion")
        if self.needs_answer and self._first("question") and "answer" in self.fields and not self._first("text"):
            return self._exchange(self._read("question"), "answer")
        if self._has_chosen():
            asked = self._first("prompt", "question", "input")
            if asked or isinstance(self.fields["chosen"], list):
                return self._with_chosen(self._turns(self._read(asked), "user") if asked else [])
        return []

    def _exchange(self, question: object, answer_key: str | None) -> list[Turn]:
        turns = self._turns(question, "user")
        answer = self._read(answer_key)
        if answer or not self._has_chosen():
            reasoning = self._first(*REASONING)
            if reasoning and isinstance(answer, str) and isinstance(self.fields[reasoning], str):
                answer = {"role": "assistant", "content": answer, "reasoning_content": self._read(reasoning)}
            turns = self._answered(turns, answer)
        return self._with_chosen(turns)

    def _answered(self, prompt: list[Turn], answer: object) -> list[Turn]:
        return _as_context(prompt) + self._turns(answer, "assistant", before=len(prompt))

    def _has_chosen(self) -> bool:
        """Whether `chosen` holds an answer, and not a flag or a position."""
        chosen = self.fields.get("chosen")
        return isinstance(chosen, str | list | dict) and not is_empty(chosen) and truth(chosen) is not False

    def _with_chosen(self, turns: list[Turn]) -> list[Turn]:
        """The chat that ends in a preference record's better answer, which may come with the turns before it."""
        is_answered = bool(turns) and turns[-1].message["role"] == "assistant"
        if not self._has_chosen() or (is_answered and truth(self.fields["chosen"])):
            return turns
        chosen = self._turns(self._read("chosen"), "assistant", before=len(turns))
        if is_answered:
            if turns[-1].message != chosen[-1].message:
                raise BadRecord(
                    'the record has an answer, and another under "chosen"; name the one to train in the source, as in '
                    "`columns: {prompt: prompt, completion: chosen}`, or set data.ignore_keys=[chosen]"
                )
            return turns
        questions = [number for number, turn in enumerate(chosen) if turn.message["role"] == "user"]
        if not questions:
            return _as_context(turns) + chosen
        answer_starts = questions[-1] + 1
        has_system = chosen[0].message["role"] == "system"
        system = [] if has_system else [turn for turn in turns[:1] if turn.message["role"] == "system"]
        return system + _as_context(chosen[:answer_starts]) + chosen[answer_starts:]

    def _history(self) -> list[Turn]:
        pairs = structured(self._read("history") or [], "history")
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise BadRecord("history should be a list of [question, answer] pairs")
        turns: list[Turn] = []
        for asked, answered in pairs:
            turns += self._turns(asked, "user", before=len(turns))
            turns += self._turns(answered, "assistant", before=len(turns))
        return turns

    def _conversation(self, value: object) -> list[Turn]:
        value = structured(value, "the turns")
        if not isinstance(value, list) or not value:
            raise BadRecord(f"expected a list of turns, found {str(value)[:60]}")
        return self._turns(value, "user")

    def _turns(self, value: object, role: str, before: int = 0) -> list[Turn]:
        """Reads a list of turns, one turn, or a text that `role` speaks. `before` turns come ahead of them."""
        if not isinstance(value, list):
            is_turn = isinstance(value, dict) and lower_keys(value).keys() & {"role", "from"}
            value = [value if is_turn else {"role": role, "content": value}]
        turns = []
        for number, written in enumerate(value, before + 1):
            if self.ignored and isinstance(written, dict):
                written = {name: item for name, item in lower_keys(written).items() if name not in self.ignored}
            turns.append(read_turn(written, f"turn {number}"))
        return turns

    def _chat(self, turns: list[Turn]) -> Chat:
        if self.fields.get("system") and turns[0].message["role"] != "system":
            turns = self._turns(text_of(self._read("system"), "system"), "system") + turns
        messages = [turn.message for turn in turns]
        weights = [float(turn.message["role"] == "assistant") if turn.weight is None else turn.weight for turn in turns]
        written_tools = listed(self._read("tools") or self._read("functions"), "tools")
        tools = [read_function(tool, "a tool") for tool in written_tools]
        unread = Counter(name for turn in turns for name in sorted(turn.unread))
        unread.update("finish_reason" for turn in turns[:-1] if turn.is_cut)
        return Chat(messages, weights, tools, unread, turns[-1].is_cut)


def _as_context(turns: list[Turn]) -> list[Turn]:
    """The turns of a prompt are not trained, whoever speaks, unless they are marked to be."""
    return [replace(turn, weight=turn.weight or 0.0) for turn in turns]
