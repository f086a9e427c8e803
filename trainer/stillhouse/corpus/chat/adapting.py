"""Rewrites a chat so that a template loses none of its tools, calls, results or system message."""

import json
import re
from itertools import count

from stillhouse.corpus.chat.chats import Chat
from stillhouse.corpus.chat.messages import Message
from stillhouse.corpus.chat.template import Template


def adapt(chat: Chat, template: Template) -> Chat:
    """Writes out, as message text, whatever the template would drop or refuse. docs/chats.md shows the form."""
    messages = [dict(message) for message in chat.messages]
    weights, tools = list(chat.weights), chat.tools
    if template.needs_ids:
        _number_calls(messages)
    for turn, message in reversed(list(enumerate(messages))):
        if "tool_calls" in message and not template.keeps_calls:
            calls = [_tagged("tool_call", _json(call["function"])) for call in message.pop("tool_calls")]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        elif "tool_calls" in message:
            message["tool_calls"] = [template.written_call(call) for call in message["tool_calls"]]
        if message["role"] == "tool" and not template.keeps_results:
            message.update(role="user", content=_tagged("tool_response", message["content"]))
            # The results of parallel calls share a turn, since many templates insist that roles alternate.
            another_follows = turn + 1 < len(chat.messages) and chat.messages[turn + 1]["role"] == "tool"
            if another_follows and weights[turn] == weights[turn + 1]:
                message["content"] += "\n" + messages.pop(turn + 1)["content"]
                del weights[turn + 1]
    if tools and not template.keeps_tools:
        listing = _tagged("tools", "\n".join(map(_json, tools)))
        tools = []
        if messages[0]["role"] == "system":
            messages[0]["content"] += f"\n\n{listing}"
        else:
            messages, weights = [{"role": "system", "content": listing}, *messages], [0.0, *weights]
    if messages[0]["role"] == "system" and not template.keeps_system and len(messages) > 1:
        messages[1]["content"] = f"{messages[0]['content']}\n\n{messages[1]['content']}"
        messages, weights = messages[1:], weights[1:]
    return Chat(messages, weights, tools)


def _number_calls(messages: list[Message]) -> None:
    """Gives tool calls and their results ids of nine letters or digits, as Mistral's templates require.

    A result without a matching id is paired with the first call that is still unanswered.
    """
    waiting: list[tuple[object, str]] = []  # the old and the new id of each unanswered call
    numbers = count(1)
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = []
            for call in calls:
                old = call.get("id")
                is_valid = re.fullmatch("[0-9A-Za-z]{9}", str(old))
                waiting.append((old, old if is_valid else f"call{next(numbers):05d}"))
            message["tool_calls"] = [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
        elif message["role"] == "tool" and waiting:
            match = next((pair for pair in waiting if pair[0] == message.get("tool_call_id")), waiting[0])
            message["tool_call_id"] = match[1]
            waiting.remove(match)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tagged(tag: str, body: str) -> str:
    return f"<{tag}>\n{body}\n</{tag}>"
