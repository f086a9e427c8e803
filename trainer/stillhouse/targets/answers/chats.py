"""Making a chat of a prompt and its answer."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from stillhouse.corpus.chat.chat_tokens import GENERATED, with_proof
from stillhouse.corpus.chat.messages import Message
from stillhouse.corpus.chat.questions import Written, cut_to, written_message
from stillhouse.corpus.chat.responses import ResponseReader
from stillhouse.corpus.chat.template import Template
from stillhouse.targets.answers.answerer import Answer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

ONLY_REASONING = "answers were left out, as they end inside their reasoning; raise answers.max_tokens and data.max_len"
UNREADABLE_CALL = "answers were left out, as a tool call in them is unfinished or malformed"


class ChatMaker:
    def __init__(self, answerers: PreTrainedTokenizerFast, readers: PreTrainedTokenizerFast) -> None:
        """The tokenizers are those of the model that answers, and of the one that will read the chats."""
        self.answerers, self.readers = answerers, readers
        self.responses = ResponseReader(Template(answerers))
        self.are_alike = (
            answerers.chat_template == readers.chat_template and answerers.get_vocab() == readers.get_vocab()
        )
        self.left_out: Counter[str] = Counter()

    def answered(self, chat: Written, prompt: list[int], answer: Answer, readers_room: int | None) -> Written | None:
        """The chat with its answer, or None if that is left out."""
        if not (message := self._message(chat, prompt, answer)):
            return None
        is_cut, generated = answer.is_cut, {}
        if self.are_alike and answer.ids and answer.text.strip():
            generated = {GENERATED: with_proof(prompt, answer.ids)}
        elif readers_room and (shorter := cut_to(message["content"], readers_room, self.readers)) != message["content"]:
            message, is_cut = message | {"content": shorter}, True
        last = written_message(message) | ({"finish_reason": "length"} if is_cut else {})
        return chat | {"messages": [*chat["messages"], last]} | generated

    def _message(self, chat: Written, prompt_ids: list[int], answer: Answer) -> Message | None:
        prompt = self.answerers.decode(prompt_ids, clean_up_tokenization_spaces=False)
        reasoning, _ = self.responses.split_reasoning(prompt, answer.text)
        stop = self.answerers.decode(answer.ids[-1:]) if answer.ids and not answer.is_cut else ""
        try:
            message = self.responses.read(prompt, answer.text, stop, chat.get("tools", []))
        except ValueError:
            self.left_out[UNREADABLE_CALL] += 1
            return None
        has_reasoned = reasoning is not None or "reasoning_content" in message
        if has_reasoned and not (message["content"].strip() or "tool_calls" in message):
            self.left_out[ONLY_REASONING] += 1
            return None
        return message
