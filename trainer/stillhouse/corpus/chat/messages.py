"""Reads one turn of a chat: its role, text, reasoning, tool calls and loss weight."""

import math
from dataclasses import dataclass
from typing import Any

from stillhouse.corpus.readers.formats import parse_json
from stillhouse.corpus.readers.meaning import SWITCHES, WEIGHTS
from stillhouse.corpus.readers.records import lower_keys, text_of
from stillhouse.corpus.readers.values import truth
from stillhouse.errors import BadRecord

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "observation"),
}
ROLE_OF = {alias: role for role, aliases in ROLES.items() for alias in aliases}
INVERSE_SWITCHES = ("masked",)  # true means that the turn is not trained
VERDICTS = ("label", "kto_tag", "desirable", "is_desirable")  # false marks a bad answer
# Trainers disagree on which way `mask` points, and the others mark stretches of a turn.
UNCLEAR_KEYS = ("mask", "train_detail", "training_detail")
REASONING = ("reasoning_content", "thinking", "reasoning", "thought")
MEDIA = tuple(
    medium + ending
    for medium in ("image", "audio", "video")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
)
TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_PARTS = (*REASONING, "think", "reasoning_text", "summary_text")
Message = dict[str, Any]


@dataclass
class Turn:
    message: Message
    weight: float | None  # None unless the data gives one
    unread: set[str]  # keys that have a value and no effect
    is_cut: bool = False  # whether a limit on tokens ended it


class _Keys:
    """The keys of a turn or of a part. Each is taken out as it is read, so what is left is unread."""

    def __init__(self, written: dict[str, Any]) -> None:
        self.left = {name: value for name, value in lower_keys(written).items() if value is not None}

    def take_all(self, *names: str) -> dict[str, Any]:
        return {name: self.left.pop(name) for name in names if name in self.left}

    def take(self, *names: str) -> Any:
        """The value of the first of these keys that has one."""
        return next((self.left.pop(name) for name in names if name in self.left), None)

    def unread(self) -> set[str]:
        return {name for name, value in self.left.items() if not is_empty(value)}


def read_turn(written: object, what: str) -> Turn:
    if not isinstance(written, dict):
        raise BadRecord(f"{what} should be an object with a role and content, but is {str(written)[:60]!r}")
    keys = _Keys(written)
    speaker = str(keys.take("role", "from")).strip()
    if speaker.lower() not in ROLE_OF:
        raise BadRecord(f'{what} has role "{speaker}"; expected system, user, assistant or tool')
    role = ROLE_OF[speaker.lower()]
    _refuse_media(keys, what)
    if (channel := keys.take("channel")) not in (None, "", "final", "commentary"):
        raise BadRecord(f"{what} is on the channel {str(channel)[:60]!r}; put reasoning under the answer's `thinking`")

    calls = keys.take_all("tool_calls", "function_call")
    called = next(filter(None, calls.values()), None)
    thoughts = list(keys.take_all(*REASONING).values()) if role == "assistant" else []
    if not called and not thoughts and not lower_keys(written).keys() & {"content", "value"}:
        raise BadRecord(f"{what} has no content; its keys are {', '.join(lower_keys(written))}")

    unread: set[str] = set()
    content, reasoning = _content(keys.take("content", "value"), what, unread)
    if reasoning and role != "assistant":
        raise BadRecord(f"{what} has a part with reasoning, which only the assistant's turns can have")
    if speaker.lower() == "function_call":
        called, content = content, ""

    message: Message = {"role": role, "content": content}
    if listed_calls := listed(called, f"{what}'s tool call"):
        message["tool_calls"] = [_call(call, f"{what}'s tool call") for call in listed_calls]
    for name, value in keys.take_all("name", "tool_call_id").items():
        if value:
            message[name] = text_of(value, name)
    texts = [_reasoning(thought, what) for thought in thoughts if thought]
    distinct = dict.fromkeys(filter(None, [*texts, reasoning]))  # servers write the same reasoning under two keys
    if distinct:
        message["reasoning_content"] = "\n\n".join(distinct)
    weight = _weight(keys, what)
    is_cut = role == "assistant" and keys.take("finish_reason") == "length"
    return Turn(message, weight, unread | keys.unread(), is_cut)


def _refuse_media(keys: _Keys, what: str) -> None:
    for name, value in keys.take_all(*MEDIA).items():
        if not is_empty(value):
            raise BadRecord(f'{what} has "{name}"; only text can be trained on')


def _weight(keys: _Keys, what: str) -> float | None:
    """The loss weight that a turn's keys give it, if they give one."""
    for name, value in keys.take_all(*UNCLEAR_KEYS).items():
        if not is_empty(value):
            raise BadRecord(f'{what} has "{name}", which we cannot follow; give the turn `weight: 0` or `weight: 1`')
    weights = {name: _number(value, what) for name, value in keys.take_all(*WEIGHTS).items()}
    switches = {}
    for name, value in keys.take_all(*SWITCHES, *INVERSE_SWITCHES).items():
        if truth(value) is None:
            raise BadRecord(f"{what} has {name} {str(value)[:60]!r}; expected true or false")
        switches[name] = truth(value) != (name in INVERSE_SWITCHES)

    says_trained = switches | {name: weight > 0 for name, weight in weights.items()}
    if len(set(says_trained.values())) > 1 or len(set(weights.values())) > 1:
        raise BadRecord(f"{what} has {' and '.join(says_trained)}, which disagree; keep one of them")
    verdicts = [name for name in VERDICTS if truth(keys.left.get(name)) is not None]
    if not all(map(truth, keys.take_all(*verdicts).values())):
        return 0.0
    return next(map(float, [*weights.values(), *switches.values()]), None)


def _number(given: Any, what: str) -> float:
    try:
        weight = float(given)
    except (TypeError, ValueError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise BadRecord(f"{what} has weight {given!r}; expected a number, 0 or more")
    return weight


def _content(content: object, what: str, unread: set[str]) -> tuple[str, str]:
    """The text and the reasoning of a turn's content. Adds the keys that its parts leave unread to `unread`."""
    if not isinstance(content, list):
        return text_of(content, f"{what}'s content"), ""
    texts, thoughts = [], []
    for written in content:
        part = _Keys(written if isinstance(written, dict) else {"text": written})
        kind = str(part.take("type") or "text")
        if kind.lower() not in (*TEXT_PARTS, *REASONING_PARTS):
            raise BadRecord(f'{what} has a part of type "{kind}"; only text can be trained on')
        _refuse_media(part, f"a part of {what}")
        if part.take_all(*WEIGHTS, *SWITCHES, *INVERSE_SWITCHES, *UNCLEAR_KEYS):
            raise BadRecord(f"{what} has a weight on one of its parts; put it on the turn, beside the role")
        is_flagged = isinstance(part.left.get("thought"), bool) and part.take("thought")
        if kind.lower() in REASONING_PARTS or is_flagged:
            thought = part.take(*REASONING_PARTS, "text", "value", "content", "summary")
            thoughts.append(_reasoning(thought, what))
        else:
            texts.append(text_of(part.take("text", "value", "content"), f"a part of {what}"))
        unread |= part.unread()
    return "".join(texts), "".join(thoughts)


def _reasoning(thought: object, what: str) -> str:
    """Reasoning is a text, or a list of parts of its own."""
    return "".join(_content(thought, f"{what}'s reasoning", set())) if thought else ""


def is_empty(value: object) -> bool:
    return value in (None, "", "[]", [], {})


def structured(value: object, what: str) -> object:
    """Parses `value` if it is a string, because tables and some JSON files hold structures as JSON text."""
    if not isinstance(value, str):
        return value
    parsed = parse_json(value)
    if isinstance(parsed, BadRecord):
        raise BadRecord(f"{what}: {parsed}")
    return parsed


def listed(value: object, what: str) -> list[object]:
    value = structured(value or [], what)
    return value if isinstance(value, list) else [value]


def read_function(item: object, what: str) -> dict[str, Any]:
    """A tool or a call in OpenAI's present form, {"type": "function", "function": {"name": ...}}."""
    item = structured(item, what)
    outer = lower_keys(item) if isinstance(item, dict) else {}
    function = outer.get("function") or outer
    if not isinstance(function, dict) or not isinstance(lower_keys(function).get("name"), str):
        raise BadRecord(f"{what} has no function name: {str(item)[:60]}")
    identity = {"id": outer["id"]} if outer.get("id") else {}
    return {**identity, "type": "function", "function": lower_keys(function)}


def _call(item: object, what: str) -> dict[str, Any]:
    """A call with its arguments as a mapping, as most templates expect. Their JSON text is kept for the others."""
    call = read_function(item, what)
    function = call["function"]
    written: object = next(filter(None, map(function.get, ("arguments", "args", "parameters", "input"))), {})
    call["function"] = {"name": function["name"], "arguments": structured(written, f"{what} arguments")}
    if isinstance(written, str):
        call["arguments_text"] = written
    return call
