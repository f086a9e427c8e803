"""Making a chat of a prompt and its answer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from stillhouse.corpus.chat.chat_tokens import GENERATED, with_proof
from stillhouse.corpus.chat.messages import Message
from stillhouse.corpus.chat.questions import Written, cut_to, written_message
from stillhouse.corpus.chat.responses import ResponseReader, message_of
from stillhouse.corpus.chat.template import Template
from stillhouse.targets.answers.answerer import Answer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

ONLY_REASONING = "answers were left out, as they end inside their reasoning; raise answers.max_tokens and data.max_len"
UNREADABLE_CALL = "answers were left out, as a tool call in them is unfinished or malformed"


@dataclass(frozen=True)
class Reply:
    """An answer as a message, whoever wrote it."""

    message: Message
    is_cut: bool
    tokens: int
    flaw: str = ""  # why it is left out
    generated: dict[str, object] | None = None  # its very ids, if the model that is trained has the same ones

    @classmethod
    def left_out(cls, flaw: str, is_cut: bool = False, tokens: int = 0) -> Reply:
        return cls(message_of(None, "", []), is_cut, tokens, flaw)

    @property
    def text(self) -> str:
        return self.message["content"]

    def within(self, room: int | None, tokenizer: PreTrainedTokenizerFast) -> Reply:
        """Cut to so many tokens of the model that will read it."""
        if self.generated or not room or (shorter := cut_to(self.text, room, tokenizer)) == self.text:
            return self
        return replace(self, message=self.message | {"content": shorter}, is_cut=True)

    def after(self, chat: Written) -> Written:
        last = written_message(self.message) | ({"finish_reason": "length"} if self.is_cut else {})
        return chat | {"messages": [*chat["messages"], last]} | ({GENERATED: self.generated} if self.generated else {})


def is_blank(message: Message) -> bool:
    return not (message["content"].strip() or "tool_calls" in message)


class ChatMaker:
    """Reads what a model in this process wrote."""

    def __init__(self, answerers: PreTrainedTokenizerFast, readers: PreTrainedTokenizerFast) -> None:
        """The tokenizers are those of the model that answers, and of the one that will read the chats."""
        self.answerers = answerers
        self.responses = ResponseReader(Template(answerers))
        self.are_alike = (
            answerers.chat_template == readers.chat_template and answerers.get_vocab() == readers.get_vocab()
        )

    def reply(self, chat: Written, prompt_ids: list[int], answer: Answer) -> Reply:
        prompt = self.answerers.decode(prompt_ids, clean_up_tokenization_spaces=False)
        reasoning, _ = self.responses.split_reasoning(prompt, answer.text)
        stop = self.answerers.decode(answer.ids[-1:]) if answer.ids and not answer.is_cut else ""
        try:
            message = self.responses.read(prompt, answer.text, stop, chat.get("tools", []))
        except ValueError:
            return Reply.left_out(UNREADABLE_CALL, answer.is_cut, answer.tokens)
        has_reasoned = reasoning is not None or "reasoning_content" in message
        if has_reasoned and is_blank(message):
            return Reply.left_out(ONLY_REASONING, answer.is_cut, answer.tokens)
        keeps_ids = self.are_alike and answer.ids and answer.text.strip()
        generated = with_proof(prompt_ids, answer.ids) if keeps_ids else None
        return Reply(message, answer.is_cut, answer.tokens, generated=generated)
