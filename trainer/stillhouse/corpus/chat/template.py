"""Choosing a chat template, and learning which kinds of message it keeps, and in what form it wants them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stillhouse.corpus.chat import probes
from stillhouse.corpus.chat.markers import Markers, between
from stillhouse.corpus.chat.messages import REASONING, Message
from stillhouse.errors import BadRecord, UserError, first_line
from stillhouse.files import storage
from stillhouse.models.tokenizer import on_day

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")


def choose_template(tokenizer: PreTrainedTokenizerFast, choice: str | None) -> None:
    """Sets the tokenizer's chat template to the recipe's choice, so that an export carries it."""
    if choice == "chatml" or not (choice or tokenizer.chat_template):
        adds_bos = tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        tokenizer.chat_template = "{{ bos_token }}" + CHATML if adds_bos else CHATML
    elif choice and names_a_file(choice):
        path = Path(choice).expanduser()
        if not path.is_file():
            raise UserError(f"data.chat_template: {choice} is not `chatml`, a Jinja template or a file")
        tokenizer.chat_template = read_template(path)
    elif choice:
        tokenizer.chat_template = choice


def names_a_file(choice: str | None) -> bool:
    """Whether `data.chat_template` is a path, and not `chatml` or a template itself."""
    return bool(choice and choice != "chatml" and "{" not in choice)


def read_template(path: Path) -> str:
    """A Jinja file, or a JSON one such as tokenizer_config.json."""
    if path.suffix != ".json":
        return path.read_text("utf-8-sig")
    content = storage.read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("chat_template"), str):
        raise UserError(f"data.chat_template: {path} has no chat_template")
    return content["chat_template"]


class Template:
    """Renders a few made-up chats to find out how the tokenizer's template behaves."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, date: str | None = None) -> None:
        self.tokenizer, self.date = tokenizer, date
        self.wants_parts = False  # whether content must be a list of parts, as for many vision models
        self.reasoning_key = "reasoning_content"
        self.wants_arguments_text = False  # whether a call's arguments must be JSON text, and not a mapping
        self.wants_bare_calls = False  # whether calls show only in a message without content

        exchange = [probes.QUESTION, probes.ANSWER]
        self._learn_content_form()
        self.keeps_reasoning = self._learn_reasoning_key()
        self.keeps_arguments = self._learn_call_form()
        self.keeps_calls = probes.PROBED in self.attempt([probes.QUESTION, probes.calling()])
        self.keeps_system = probes.PROBED in self.attempt([probes.SYSTEM, *exchange])
        self.keeps_tools = probes.PROBED in self.attempt(exchange, [probes.TOOL])
        self.keeps_results = probes.RETURNED in self.attempt([probes.QUESTION, probes.calling(), probes.RESULT])
        unnumbered = self.attempt([probes.QUESTION, probes.calling(numbered=False)])
        self.needs_ids = self.keeps_calls and probes.PROBED not in unnumbered
        self.markers = Markers(tokenizer, self.attempt)
        self.prompt_end = between(self.attempt([probes.QUESTION], prompt=True), probes.ASKED)  # after the question

    def _learn_content_form(self) -> None:
        exchange = [probes.QUESTION, probes.ANSWER]
        if probes.ANSWERED not in self.attempt(exchange):
            self.wants_parts = True
            self.wants_parts = probes.ANSWERED in self.attempt(exchange)
        try:
            rendered = self.render(exchange)
        except BadRecord as error:
            raise UserError(f"the chat template cannot render a plain exchange: {error}") from None
        if probes.ANSWERED not in rendered.partition(probes.ASKED)[2]:
            raise UserError("the chat template drops a plain question or its answer; try data.chat_template=chatml")

    def _learn_reasoning_key(self) -> bool:
        """Whether there is a key under which the template shows reasoning."""
        thoughtful = [probes.QUESTION, probes.ANSWER | {"reasoning_content": probes.THOUGHT}]
        for name in REASONING:
            self.reasoning_key = name
            if probes.THOUGHT in self.attempt(thoughtful):
                return True
        self.reasoning_key = "reasoning_content"
        return False

    def _learn_call_form(self) -> bool:
        """Whether there is a form in which the template shows a call with its arguments."""
        for bare, as_text in product((False, True), repeat=2):
            self.wants_bare_calls, self.wants_arguments_text = bare, as_text
            rendered = self.attempt([probes.QUESTION, probes.calling()])
            is_pythons_notation = str(probes.ARGUMENTS) in rendered  # the template took the mapping for text
            if probes.PROBED in rendered and probes.ARGUMENT in rendered and not is_pythons_notation:
                return True
        self.wants_bare_calls = self.wants_arguments_text = False
        return False

    def render(self, messages: list[Message], tools: Sequence[object] | None = None, prompt: bool = False) -> str:
        written = [self.written(message) for message in messages]
        try:
            source = on_day(self.tokenizer.get_chat_template(tools=tools or None), self.date)
            return self.tokenizer.apply_chat_template(
                written, tools=tools or None, tokenize=False, add_generation_prompt=prompt, chat_template=source
            )
        except Exception as error:  # a template is a program, so it can raise anything
            raise BadRecord(
                f"the chat template refuses this chat ({first_line(error)}); try data.chat_template=chatml"
            ) from None

    def attempt(self, messages: list[Message], tools: Sequence[object] | None = None, prompt: bool = False) -> str:
        """The rendered chat, or "" if the template refuses it."""
        try:
            return self.render(messages, tools, prompt)
        except BadRecord:
            return ""

    def written(self, message: Message) -> Message:
        """The message in the form that this template reads."""
        message = dict(message)
        if "reasoning_content" in message:
            message[self.reasoning_key] = message.pop("reasoning_content")
        if self.wants_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" in message:
            message["tool_calls"] = [self.written_call(call) for call in message["tool_calls"]]
            if self.wants_bare_calls:
                message["content"] = None
        return message

    def written_call(self, call: dict[str, Any]) -> dict[str, Any]:
        call = dict(call)
        text, arguments = call.pop("arguments_text", None), call["function"]["arguments"]
        if self.wants_arguments_text and not isinstance(arguments, str):
            call["function"] = call["function"] | {"arguments": text or json.dumps(arguments, ensure_ascii=False)}
        return call
