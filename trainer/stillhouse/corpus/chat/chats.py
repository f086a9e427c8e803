"""The shapes in which people store chats, read into one."""

import math
from dataclasses import dataclass, field
from typing import Any

from stillhouse.corpus.readers.formats import parse_json
from stillhouse.corpus.readers.records import Record, column, lower_keys, text_of
from stillhouse.errors import BadRecord
from stillhouse.recipe.schema import Source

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
    """A chat, or plain text. Columns that the recipe names come first; otherwise the keys decide."""
    named = {role: column(record, name) for role, name in source.columns.items()}
    if "text" in named and len(named) == 1:
        return text_of(named["text"], "text")
    if "messages" in named:
        return _chat(named["messages"], record.fields)
    if named:
        prompt, completion = (
            named[part] if part in named else column(record, part) for part in ("prompt", "completion")
        )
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
        history = [
            turn for pair in _history(fields) for turn in _as_turns(pair[0], "user") + _as_turns(pair[1], "assistant")
        ]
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


def _history(fields: dict[str, Any]) -> list[Any]:
    pairs = _structured(fields.get("history") or [], "history")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRecord("history should be a list of [question, answer] pairs")
    return pairs


def _as_turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _structured(value: Any, what: str) -> Any:
    """Tables, and some JSON files, hold structures as JSON text."""
    if isinstance(value, str) and isinstance(value := parse_json(value), BadRecord):
        raise BadRecord(f"{what}: {value}")
    return value


def _chat(turns: Any, fields: dict[str, Any]) -> Chat:
    turns = _structured(turns, "the turns")
    if not isinstance(turns, list) or not turns:
        raise BadRecord(f"expected a list of turns, found {str(turns)[:60]}")
    parsed = [_turn(turn, f"turn {number}") for number, turn in enumerate(turns, 1)]
    if fields.get("system") and parsed[0][0]["role"] != "system":
        parsed.insert(0, ({"role": "system", "content": text_of(fields["system"], "system")}, 0.0))
    tools = [_function(tool, "a tool") for tool in _listed(fields.get("tools") or fields.get("functions"), "tools")]
    return Chat([message for message, _ in parsed], [weight for _, weight in parsed], tools)


def _turn(turn: Any, what: str) -> tuple[Message, float]:
    if not isinstance(turn, dict):
        raise BadRecord(f"{what} should be an object with a role and content, but is {str(turn)[:60]!r}")
    turn = lower_keys(turn)
    written = str(_first(turn, "role", "from")).strip()
    if written.lower() not in ROLE_OF:
        raise BadRecord(f'{what} has role "{written}"; expected system, user, assistant or tool')
    calls = _first(turn, "tool_calls", "function_call")
    if not calls and not turn.keys() & {"content", "value"}:
        raise BadRecord(f"{what} has no content; its keys are {', '.join(turn)}")

    message: Message = {"role": ROLE_OF[written.lower()], "content": _content(_first(turn, "content", "value"), what)}
    if written.lower() == "function_call":
        calls, message["content"] = message["content"], ""
    if calls := _listed(calls, f"{what}'s tool call"):
        message["tool_calls"] = [_call(call, f"{what}'s tool call") for call in calls]
    message |= {
        name: text_of(turn[name], name) for name in ("name", "tool_call_id", "reasoning_content") if turn.get(name)
    }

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


def _content(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return text_of(content, f"{what}'s content")
    parts = [lower_keys(part) if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if str(part.get("type", "text")).lower() not in ("text", "input_text", "output_text"):
            raise BadRecord(f'{what} has a part of type "{part["type"]}"; only text can be trained on')
        if _first(part, *WEIGHT_KEYS) is not None:
            raise BadRecord(f"{what} has a weight on one of its parts; put it on the turn, beside the role")
    return "".join(text_of(_first(part, "text", "value"), f"a part of {what}") for part in parts)


def _listed(value: Any, what: str) -> list[Any]:
    value = _structured(value or [], what)
    return value if isinstance(value, list) else [value]


def _function(item: Any, what: str) -> dict[str, Any]:
    """A tool or a call in OpenAI's present form, {"type": "function", "function": {"name": ...}}."""
    item = _structured(item, what)
    outer = lower_keys(item) if isinstance(item, dict) else {}
    function = outer.get("function") or outer
    if not isinstance(function, dict) or not isinstance(lower_keys(function).get("name"), str):
        raise BadRecord(f"{what} has no function name: {str(item)[:60]}")
    identity = {"id": outer["id"]} if outer.get("id") else {}
    return {**identity, "type": "function", "function": lower_keys(function)}


def _call(item: Any, what: str) -> dict[str, Any]:
    call = _function(item, what)
    # Chat templates expect arguments as a mapping, and would quote JSON text a second time.
    arguments = _structured(call["function"].get("arguments") or {}, f"{what} arguments")
    call["function"] = {"name": call["function"]["name"], "arguments": arguments}
    return call
