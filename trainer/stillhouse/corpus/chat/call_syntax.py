"""Reads the tool calls in what a model wrote. Their syntax is learned from how its template writes made-up ones."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stillhouse.corpus.chat import probes
from stillhouse.corpus.chat.adapting import adapt
from stillhouse.corpus.chat.chats import Chat
from stillhouse.corpus.chat.markers import between, common_start
from stillhouse.corpus.chat.template import Template
from stillhouse.corpus.text.special_tokens import any_of

FIRST_KEY, SECOND_KEY, NUMBER = "zqhprobe", "zqiprobe", 91357
NAME = r"[\w.-]+"
Call = dict[str, Any]  # in OpenAI's form


def loosely(text: str) -> str:
    """A pattern for the text, with any spacing."""
    return r"\s*".join(map(re.escape, text.split()))


@dataclass(frozen=True)
class ArgumentSyntax:
    """What stands around one kind of value, where a call's arguments are not JSON."""

    before: str  # between the key and the value
    between: str  # between the value and the next key
    after: str  # after the last value


class CallSyntax:
    def __init__(self, template: Template) -> None:
        self._template = template
        one = self._written({FIRST_KEY: probes.ARGUMENT})
        before_name, _, after_name = one.partition(probes.PROBED)
        before_answer = between(template.attempt([probes.QUESTION, probes.ANSWER]), probes.ASKED, probes.ANSWERED)
        header = before_answer.rstrip() if before_name.startswith(before_answer.rstrip()) else template.prompt_end
        self.opening = before_name.removeprefix(header).strip()

        # Where a template writes the name twice, the second is part of what leads to the arguments.
        lead = after_name.partition(FIRST_KEY)[0]
        self._is_json = bool(re.search(r'\{\s*"$', lead))
        if self._is_json:
            lead = after_any_name = lead.rpartition("{")[0]
        else:
            after_any_name = common_start(lead, between(self._written({}), probes.PROBED))
            self._text, self._other = map(self._argument_syntax, (probes.ARGUMENT, NUMBER))
        self._lead = re.compile(rf"\s*{loosely(lead).replace(probes.PROBED, NAME)}\s*")

        name = rf"\s*({NAME})(?=\s*{loosely(after_any_name).replace(probes.PROBED, NAME)})"
        before_second = between(self._written({FIRST_KEY: probes.ARGUMENT}, times=2), probes.ARGUMENT, probes.PROBED)
        link = common_start(before_second.rstrip()[::-1], self.opening[::-1])[::-1]
        self._first = re.compile(loosely(self.opening) + name if self.opening and FIRST_KEY in one else "(?!)")
        self._next = re.compile(loosely(link) + name)

    def _written(self, arguments: dict[str, object], times: int = 1) -> str:
        """What follows a question that is answered with calls, up to the stop."""
        chat = adapt(Chat([probes.QUESTION, probes.calling(times, arguments=arguments)], [0.0, 1.0]), self._template)
        before, name, after = between(self._template.attempt(chat.messages), probes.ASKED).partition(probes.PROBED)
        return before + name + any_of(self._template.markers.stops).split(after)[0]

    def _argument_syntax(self, value: object) -> ArgumentSyntax:
        two_keys = self._written({FIRST_KEY: value, SECOND_KEY: value})
        before, _, separator = between(two_keys, FIRST_KEY, SECOND_KEY).partition(str(value))
        alone, followed = (between(self._written({FIRST_KEY: value}, times), str(value)) for times in (1, 2))
        return ArgumentSyntax(before, separator, common_start(alone, followed or alone).rstrip())

    def split(self, text: str, tools: list[dict[str, Any]]) -> tuple[str, list[Call]]:
        """The text before the first call, and the calls. Raises ValueError if one is malformed or unfinished."""
        if not (found := self._first.search(text)):
            return text, []
        before, calls = text[: found.start()].rstrip(), []
        while found:
            arguments, end = self._arguments(text, found.end(), _text_keys(tools, found[1]))
            calls.append({"type": "function", "function": {"name": found[1], "arguments": arguments}})
            found = self._next.search(text, end)
        return before, calls

    def _arguments(self, text: str, start: int, text_keys: set[str]) -> tuple[object, int]:
        """The arguments that follow a name, and where they end."""
        if not (lead := self._lead.match(text, start)):
            return {}, start
        if self._is_json:
            return json.JSONDecoder().raw_decode(text, lead.end())
        arguments: dict[str, object] = {}
        position, has_more = lead.end(), not text.startswith(self._other.after, lead.end())
        while has_more:
            as_text = self._argument(self._text, text, position)
            if not (found := as_text or self._argument(self._other, text, position)):
                raise ValueError("an argument has no end")
            if self._text != self._other:
                arguments[found["key"]] = self._unquoted(found["value"]) if as_text else _literal(found["value"])
            else:  # the text 7 and the number 7 look alike, so the tool's definition decides
                arguments[found["key"]] = found["value"] if found["key"] in text_keys else _literal(found["value"])
            position, has_more = found.end(), found["more"] is not None
        return arguments, position

    def _argument(self, syntax: ArgumentSyntax, text: str, position: int) -> re.Match[str] | None:
        next_key = NAME + re.escape(common_start(self._text.before, self._other.before))
        end = f"(?P<more>{re.escape(syntax.between)})(?={next_key})|{re.escape(syntax.after)}"
        pattern = f"(?P<key>{NAME}){re.escape(syntax.before)}(?P<value>.*?)(?:{end})"
        return re.compile(pattern, re.DOTALL).match(text, position)

    def _unquoted(self, value: str) -> str:
        """Between quotes, as in Python, a text may have escapes."""
        quote = self._text.before[-1:]
        if quote in ("'", '"') and isinstance(unescaped := _literal(quote + value + quote), str):
            return value if unescaped == quote + value + quote else unescaped
        return value


def _text_keys(tools: list[dict[str, Any]], name: str) -> set[str]:
    with suppress(StopIteration, LookupError, TypeError, AttributeError):  # a definition may have any shape
        tool = next(tool["function"] for tool in tools if tool["function"]["name"] == name)
        return {key for key, schema in tool["parameters"]["properties"].items() if schema.get("type") == "string"}
    return set()


def _literal(text: str) -> object:
    """The value that the text spells in JSON or in Python, or else the text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text)))
    return text
