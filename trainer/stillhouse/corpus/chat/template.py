"""A chat template, and where each turn lies in the text that it renders.

Templates seldom mark their turns, and some rewrite earlier ones. So a turn is found by rendering the chat again with
that turn's content replaced, and seeing what changes.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse import storage
from stillhouse.corpus.chat.chats import Chat, Message
from stillhouse.errors import BadRecord, UserError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CHATML_MARKERS = ("<|im_start|>", "<|im_end|>")
# Private-use characters, which no template treats specially.
ASKED, ANSWERED, PROBED = "\U0010fff0", "\U0010fff1", "\U0010fff2"


def choose_template(tokenizer: PreTrainedTokenizerFast, choice: str | None) -> None:
    """Sets the tokenizer's chat template to the recipe's choice, so that an export carries it."""
    if choice == "chatml" or not (choice or tokenizer.chat_template):
        adds_bos = tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        tokenizer.chat_template = "{{ bos_token }}" + CHATML if adds_bos else CHATML
    elif choice and "{" in choice:
        tokenizer.chat_template = choice
    elif choice:
        path = Path(choice).expanduser()
        if not path.is_file():
            raise UserError(f"data.chat_template: {choice} is not `chatml`, a Jinja template or a file")
        tokenizer.chat_template = read_template(path)


def read_template(path: Path) -> str:
    """A Jinja file, or a JSON one such as tokenizer_config.json."""
    if path.suffix != ".json":
        return path.read_text("utf-8-sig")
    content = storage.read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("chat_template"), str):
        raise UserError(f"data.chat_template: {path} has no chat_template")
    return content["chat_template"]


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


class Template:
    """Renders a few made-up chats to learn how a template marks turns, and which kinds of message it keeps."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        self.controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        question, answer = _user(ASKED), {"role": "assistant", "content": ANSWERED}
        try:
            asked = self.render([question])
            prompted = self.render([question], prompt=True)
            answered = self.render([question, answer])
            between, after = answered.split(ASKED)[1].split(ANSWERED)
        except (BadRecord, IndexError, ValueError) as error:
            raise UserError(f"the chat template cannot render a plain exchange: {error}") from None

        # Some tokenizers do not flag their turn markers as special, so added tokens in the prompt are control tokens
        # too. Reasoning tags such as <think> are not, because the data has to be able to write them.
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if not token.special]
        self.controls += [token for token in added if token.strip() and token in prompted and "think" not in token]
        header = prompted.removeprefix(asked) if prompted.startswith(asked) and prompted != asked else between
        while header not in between:  # the prompt may go on to open a reasoning block
            header = header[:-1]
        self.header = header
        self.end_marker = self._marker(after)
        after_question = between.partition(header or between or " ")[0]
        user_end = self._marker(after_question)

        tool = {
            "type": "function",
            "function": {"name": PROBED, "description": "", "parameters": {"type": "object", "properties": {}}},
        }
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": PROBED, "arguments": {}}}],
        }
        result = {"role": "tool", "content": ANSWERED, "name": "f", "tool_call_id": "call00001"}
        called = self._attempt([question, call])
        self.keeps_system = PROBED in self._attempt([{"role": "system", "content": PROBED}, question, answer])
        self.keeps_tools = PROBED in self._attempt([question, answer], [tool])
        self.keeps_calls = PROBED in called
        self.keeps_results = ANSWERED in self._attempt([question, call, result])
        unnumbered = call | {"tool_calls": [{"type": "function", "function": {"name": PROBED, "arguments": {}}}]}
        self.needs_ids = self.keeps_calls and PROBED not in self._attempt([question, unnumbered])

        call_end = ""
        if self.keeps_calls:
            call_end = next((token for token in self.controls if called.rstrip().endswith(token)), "")
        closers = filter(None, (self.end_marker, user_end, call_end, tokenizer.eos_token))
        any_closer = "|".join(map(re.escape, closers)) or "(?!)"  # (?!) never matches
        self._closer = re.compile(rf"\s*({any_closer})")

    def render(self, messages: list[Message], tools: Sequence[object] | None = None, prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, so it can raise anything
            raise BadRecord(
                f"the chat template refuses this chat ({first_line(error)}); try data.chat_template=chatml"
            ) from None

    def _attempt(self, messages: list[Message], tools: Sequence[object] | None = None) -> str:
        """The rendered chat, or "" if the template refuses it."""
        try:
            return self.render(messages, tools)
        except BadRecord:
            return ""

    def _marker(self, text: str) -> str:
        """The marker that ends a turn, given the text that follows the turn's content."""
        return next((token for token in self.controls if text.lstrip().startswith(token)), text.strip())

    def adapt(self, chat: Chat) -> Chat:
        """Writes out, as message text, whatever the template would drop or refuse. docs/chats.md shows the form."""
        messages = [dict(message) for message in chat.messages]
        weights, tools = list(chat.weights), chat.tools
        if self.needs_ids:
            _number_calls(messages)
        for turn, message in reversed(list(enumerate(messages))):
            if "tool_calls" in message and not self.keeps_calls:
                calls = [_tagged("tool_call", _json(call["function"])) for call in message.pop("tool_calls")]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            if message["role"] == "tool" and not self.keeps_results:
                message.update(role="user", content=_tagged("tool_response", message["content"]))
                # The results of parallel calls share a turn, since many templates insist that roles alternate.
                another_follows = turn + 1 < len(chat.messages) and chat.messages[turn + 1]["role"] == "tool"
                if another_follows and weights[turn] == weights[turn + 1]:
                    message["content"] += "\n" + messages.pop(turn + 1)["content"]
                    del weights[turn + 1]
        if tools and not self.keeps_tools:
            listing = _tagged("tools", "\n".join(map(_json, tools)))
            tools = []
            if messages[0]["role"] == "system":
                messages[0]["content"] += f"\n\n{listing}"
            else:
                messages, weights = [{"role": "system", "content": listing}, *messages], [0.0, *weights]
        if messages[0]["role"] == "system" and not self.keeps_system and len(messages) > 1:
            messages[1]["content"] = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            messages, weights = messages[1:], weights[1:]
        return Chat(messages, weights, tools)

    def span(self, chat: Chat, text: str, turn: int) -> tuple[int, int]:
        """The (start, end) of a turn's trained characters in `text`: from after its header to after its end marker."""
        message = chat.messages[turn]
        stand_in = {name: value for name, value in message.items() if name != "reasoning_content"}
        stand_in["content"] = PROBED
        if calls := message.get("tool_calls"):
            stand_in["tool_calls"] = [call | {"function": call["function"] | {"name": PROBED}} for call in calls]
        other = self.render([*chat.messages[:turn], stand_in, *chat.messages[turn + 1 :]], chat.tools)
        if PROBED not in other:
            raise BadRecord(
                f"the chat template drops turn {turn + 1} ({message['role']}); try data.chat_template=chatml"
            )

        start = _shared(text, other)
        shared_suffix = _shared(text[start:][::-1], other[start:][::-1])
        end = len(text) - shared_suffix
        # Later turns may repeat a call's name, so a call ends at the first end marker and not at the last change.
        closer = self._closer.search(text, start) if calls else self._closer.match(text, end)
        if closer:
            end = closer.end()
        if message["role"] == "assistant":
            # The template may put text of its own, such as <think>, after the header. The model has to write that too.
            for header in filter(None, (self.header, self.header.rstrip())):  # a call may follow it without the space
                at = text.rfind(header, 0, start)
                if at >= 0 and not self._closer.search(text, at + len(header), start):
                    return at + len(header), end
        return start, end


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


def _shared(one: str, other: str) -> int:
    """The length of the common prefix."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are not paths)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tagged(tag: str, body: str) -> str:
    return f"<{tag}>\n{body}\n</{tag}>"
