"""A conversation with a trained model, in the form that it was trained on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from stillhouse import console
from stillhouse.corpus.chat.chat_tokens import ChatEncoder
from stillhouse.corpus.chat.generation import Show, TextGenerator
from stillhouse.corpus.chat.messages import Message
from stillhouse.corpus.chat.responses import ResponseReader, message_of
from stillhouse.errors import UserError
from stillhouse.models import loading
from stillhouse.recipe.data import Data

if TYPE_CHECKING:
    from transformers import PreTrainedModel

USUAL_CONTEXT = 4096  # for a model whose config names no limit


class Conversation:
    """A model without chats has no memory: it continues each text afresh."""

    def __init__(self, model: PreTrainedModel, words: TextGenerator, data: Data, system: str | None) -> None:
        self.model, self.words = model, words
        self.context = loading.context_length(model.config) or USUAL_CONTEXT
        data = data.model_copy(update={"max_len": self.context, "date": None})
        self._encoder = ChatEncoder(words.tokenizer, data) if words.template else None
        self._reader = ResponseReader(words.template) if words.template else None
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []

    def reply(self, text: str, most: int, temperature: float | None, show: Show, show_reasoning: Show) -> None:
        question: Message = {"role": "user", "content": text}
        prompt = self._with_history(question, most) if self._encoder else self.words.prompt(text)
        if not prompt or len(prompt) >= self.context:
            raise UserError(f"that is too long for this model, which reads at most {self.context:,} tokens")
        sampling: dict[str, Any] = {}
        if temperature is not None:
            sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        write = partial(self.words.write, self.model, prompt, min(most, self.context - len(prompt)), **sampling)
        if not self._reader:
            show(text)
            write(show=show)
            return
        stream = Stream(self._reader, self.words.decode(prompt, special=True), show, show_reasoning)
        write(show=stream.add)
        self._turns += [question, stream.finish()]

    def _with_history(self, question: Message, most: int) -> list[int] | None:
        """The oldest exchanges are forgotten until there is room for an answer."""
        assert self._encoder
        while True:
            ids = self._encoder.question([*self._system, *self._turns, question])
            prompt = ids and self.words.as_the_models(ids)
            if not self._turns or (prompt and len(prompt) + min(most, self.context // 2) <= self.context):
                return prompt
            console.say("(The context is full, so the oldest exchange is forgotten.)")
            del self._turns[:2]


@dataclass
class Stream:
    """Shows a response as it is written, with its reasoning apart and without the markers."""

    reader: ResponseReader
    prompt: str
    show_answer: Show
    show_reasoning: Show
    _text: str = ""
    _reasoning_shown: str = ""
    _answer_shown: str = ""

    def add(self, piece: str) -> None:
        self._text += piece
        reasoning, answer = self.reader.split_reasoning(self.prompt, self._text)
        unsure = self.reader.longest_marker
        if answer[:-unsure]:
            self._show(reasoning, answer[:-unsure])
        else:
            self._show((reasoning or "")[:-unsure], "")

    def finish(self) -> Message:
        reasoning, answer = self.reader.split_reasoning(self.prompt, self._text)
        self._show(reasoning, answer)
        return message_of(reasoning, answer, [])

    def _show(self, reasoning: str | None, answer: str) -> None:
        """Each is all of that part that is certain by now."""
        if reasoning and answer:
            reasoning += "\n\n"
        if reasoning and len(reasoning) > len(self._reasoning_shown):
            self.show_reasoning(reasoning[len(self._reasoning_shown) :])
            self._reasoning_shown = reasoning
        self.show_answer(answer[len(self._answer_shown) :])
        self._answer_shown = answer
