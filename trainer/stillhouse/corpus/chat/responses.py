"""Turns what a model wrote after its prompt into a message, with reasoning, answer and tool calls apart.

transformers parses it for a tokenizer that has a `response_template`. Few have one, so for the others the markers are
learned from the chat template.
"""

import re
from typing import Any

from stillhouse.corpus.chat import probes
from stillhouse.corpus.chat.call_syntax import CallSyntax, loosely
from stillhouse.corpus.chat.markers import between
from stillhouse.corpus.chat.messages import REASONING, Message
from stillhouse.corpus.chat.template import Template

USUAL_MARKERS = ("<think>", "</think>")  # for a template that strips reasoning, and so does not show them
FROM_THE_LAST_TAG = re.compile(r"[<\[][^<\[]*$")


class ResponseReader:
    def __init__(self, template: Template) -> None:
        self.template, self._calls = template, CallSyntax(template)
        plain = template.attempt([probes.QUESTION, probes.ANSWER])
        thoughtful = template.attempt([probes.QUESTION, probes.ANSWER | {"reasoning_content": probes.THOUGHT}])
        self._before_answer = self._beyond_the_prompt(between(plain, probes.ASKED, probes.ANSWERED))
        self._after_answer = between(plain, probes.ANSWERED, template.markers.answer_end or None)

        before_reasoning = between(thoughtful, probes.ASKED, probes.THOUGHT)
        last_tag = "".join(FROM_THE_LAST_TAG.findall(before_reasoning))
        opening = self._beyond_the_prompt(before_reasoning).strip() or last_tag.strip()
        closing = between(thoughtful, probes.THOUGHT, probes.ANSWERED)
        closing = closing.removesuffix(self._before_answer).strip() or closing.strip()  # a call may follow it too
        self._opening, self._closing = (opening, closing) if opening and closing else USUAL_MARKERS
        self._reasoning = re.compile(rf"\s*{loosely(self._opening)}(.*?)(?:{loosely(self._closing)}\n*|\Z)", re.DOTALL)

    def _beyond_the_prompt(self, text: str) -> str:
        prompt = self.template.prompt_end
        return text.removeprefix(prompt) if text.startswith(prompt) else ""

    @property
    def longest_marker(self) -> int:
        """So many characters at the end of an unfinished text may turn out to be part of a marker."""
        return 2 + max(map(len, (self._opening, self._closing, self._before_answer, self._after_answer)))

    def is_opened(self, prompt: str) -> bool:
        """Whether the prompt has begun the reasoning."""
        return prompt.rstrip().endswith(self._opening)

    def split_reasoning(self, prompt: str, text: str) -> tuple[str | None, str]:
        """The reasoning, if any was begun, and the text that follows it."""
        text = self._opening + text if self.is_opened(prompt) else text
        found = self._reasoning.match(text)
        reasoning, rest = (found[1].strip(), text[found.end() :]) if found else (None, text)
        return reasoning, rest.removeprefix(self._before_answer).removesuffix(self._after_answer)

    def read(self, prompt: str, text: str, stop: str, tools: list[dict[str, Any]]) -> Message:
        """`text` has its special tokens, and ends before `stop`. Raises ValueError for a call that cannot be read."""
        if getattr(self.template.tokenizer, "response_template", None):
            return self._by_transformers(prompt, text, stop, tools)
        reasoning, rest = self.split_reasoning(prompt, text)
        content, calls = self._calls.split(rest, tools)
        if tools and any(
            marker in content for marker in (self._calls.opening, *self.template.markers.controls) if marker
        ):
            raise ValueError("a call is not written as the template writes one")
        return message_of(reasoning, content, calls)

    def _by_transformers(self, prompt: str, text: str, stop: str, tools: list[dict[str, Any]]) -> Message:
        parsed = self.template.tokenizer.parse_response(text + stop, prefix=prompt, tools=tools or None)
        reasoning = next((parsed[name] for name in REASONING if name in parsed), None)
        return message_of(reasoning, (parsed.get("content") or "").removesuffix(stop), parsed.get("tool_calls") or [])


def message_of(reasoning: str | None, content: str, calls: list[dict[str, Any]]) -> Message:
    parts = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {name: part for name, part in parts.items() if part}
