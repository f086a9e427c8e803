"""Reads the common formats of chat data into one `Chat`."""

import math
from dataclasses import dataclass, field
from typing import Any

from stillhouse.corpus.readers.formats import parse_json
from stillhouse.corpus.readers.records import Record, column, lower_keys, text_of
from stillhouse.errors import BadRecord
from stillhouse.recipe.source import Source

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "observation"),
}
ROLE_OF = {alias: role for role, aliases in ROLES.items() for alias in aliases}
WEIGHT_KEYS = ("weight", "loss_weight")
Message = dict[str, Any]


@dataclass
class Chat:
    messages: list[Message]  # as `apply_chat_template` takes them
    weights: list[float]  # one per message
    tools: list[dict[str, Any]] = field(default_factory=list)


def parse_record(record: Record, source: Source) -> Chat | str:
    """Reads a record as a chat or as plain text, from the columns that the recipe names, or else by its keys."""
    named = {role: column(record, name) for role, name in source.columns.items()}
    if "text" in named and len(named) == 1:
        return text_of(named["text"], "text")
    if "messages" in named:
        return _chat(named["messages"], record.fields)
    if named:
        prompt = named["prompt"] if "prompt" in named else column(record, "prompt")
        completion = named["completion"] if "completion" in named else column(record, "completion")
        return _chat(_as_turns(prompt, "user") + _as_turns(completion, "assistant"), record.fields)

    # Tables give every record every column, so an empty cell says nothing about the shape.
    fields = {name: value for name, value in record.fields.items() if value is not None}
    for name in ("messages", "conversations", "conversation"):
        if name in fields:
            return _chat(fields[name], fields)
    answer = next((name for name in ("output", "response") if name in record.fields), None)
    if "instruction" in fields and answer:
        parts = (text_of(fields.get(name), name) for name in ("instruction", "input", "context"))
        question = "\n\n".join(filter(None, parts))
        history = []
        for asked, answered in _history(fields):
            history += _as_turns(asked, "user") + _as_turns(answered, "assistant")
        return _chat(history + _as_turns(question, "user") + _as_turns(fields.get(answer), "assistant"), fields)
    if "prompt" in fields and "completion" in record.fields:
        return _chat(_as_turns(fields["prompt"], "user") + _as_turns(fields.get("completion"), "assistant"), fields)
    if "text" in fields:
        return text_of(fields["text"], "text")
    raise BadRecord(
        f"a record with {', '.join(fields) or 'nothing'} is no shape that we know (messages, conversations, "
        "instruction and output, prompt and completion, text). Name its columns in the source, as in "
        "`columns: {prompt: NAME, completion: NAME}`"
    )


def _history(fields: dict[str, object]) -> list[list[object]]:
    pairs = _structured(fields.get("history") or [], "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRecord("history should be a list of [question, answer] pairs")
    return pairs


def _as_turns(value: object, role: str) -> list[object]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _structured(value: object, what: str) -> object:
    """Parses `value` if it is a string, because tables and some JSON files hold structures as JSON text."""
    if not isinstance(value, str):
        return value
    parsed = parse_json(value)
    if isinstance(parsed, BadRecord):
        raise BadRecord(f"{what}: {parsed}")
    return parsed


def _chat(turns: object, fields: dict[str, object]) -> Chat:
    turns = _structured(turns, "the turns")
    if not isinstance(turns, list) or not turns:
        raise BadRecord(f"expected a list of turns, found {str(turns)[:60]}")
    parsed = [_turn(turn, f"turn {number}") for number, turn in enumerate(turns, 1)]
    messages = [message for message, _ in parsed]
    weights = [weight for _, weight in parsed]
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(fields["system"], "system")})
        weights.insert(0, 0.0)
    tools = _listed(fields.get("tools") or fields.get("functions"), "tools")
    return Chat(messages, weights, [_function(tool, "a tool") for tool in tools])


def _turn(turn: object, what: str) -> tuple[Message, float]:
    """A turn's message and its loss weight, which by default is 1 for the assistant and 0 for other roles."""
    if not isinstance(turn, dict):
        raise BadRecord(f"{what} should be an object with a role and content, but is {str(turn)[:60]!r}")
    turn = lower_keys(turn)
    written = str(_first(turn, "role", "from")).strip()
    if written.lower() not in ROLE_OF:
        raise BadRecord(f'{what} has role "{written}"; expected system, user, assistant or tool')
    calls = _first(turn, "tool_calls", "function_call")
    if not calls and not turn.keys() & {"content", "value"}:
        raise BadRecord(f"{what} has no content; its keys are {', '.join(turn)}")

    content = _content(_first(turn, "content", "value"), what)
    message: Message = {"role": ROLE_OF[written.lower()], "content": content}
    if written.lower() == "function_call":
        calls, message["content"] = message["content"], ""
    calls = _listed(calls, f"{what}'s tool call")
    if calls:
        message["tool_calls"] = [_call(call, f"{what}'s tool call") for call in calls]
    for name in ("name", "tool_call_id", "reasoning_content"):
        if turn.get(name):
            message[name] = text_of(turn[name], name)

    given = _first(turn, *WEIGHT_KEYS)
    try:
        weight = float(message["role"] == "assistant" if given is None else given)
    except (TypeError, ValueError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise BadRecord(f"{what} has weight {given!r}; expected a number, 0 or more")
    return message, weight


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _content(content: object, what: str) -> str:
    if not isinstance(content, list):
        return text_of(content, f"{what}'s content")
    parts = [lower_keys(part) if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if str(part.get("type", "text")).lower() not in ("text", "input_text", "output_text"):
            raise BadRecord(f'{what} has a part of type "{part["type"]}"; only text can be trained on')
        if _first(part, *WEIGHT_KEYS) is not None:
            raise BadRecord(f"{what} has a weight on one of its parts; put it on the turn, beside the role")
    return "".join(text_of(_first(part, "text", "value"), f"a part of {what}") for part in parts)


def _listed(value: object, what: str) -> list[object]:
    value = _structured(value or [], what)
    return value if isinstance(value, list) else [value]


def _function(item: object, what: str) -> dict[str, Any]:
    """A tool or a call in OpenAI's present form, {"type": "function", "function": {"name": ...}}."""
    item = _structured(item, what)
    outer = lower_keys(item) if isinstance(item, dict) else {}
    function = outer.get("function") or outer
    if not isinstance(function, dict) or not isinstance(lower_keys(function).get("name"), str):
        raise BadRecord(f"{what} has no function name: {str(item)[:60]}")
    identity = {"id": outer["id"]} if outer.get("id") else {}
    return {**identity, "type": "function", "function": lower_keys(function)}


def _call(item: object, what: str) -> dict[str, Any]:
    call = _function(item, what)
    # Chat templates expect arguments as a mapping, and would quote JSON text a second time.
    arguments = _structured(call["function"].get("arguments") or {}, f"{what} arguments")
    call["function"] = {"name": call["function"]["name"], "arguments": arguments}
    return call
