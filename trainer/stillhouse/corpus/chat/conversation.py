"""A conversation with a trained model, in the form that it was trained on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stillhouse import console
from stillhouse.corpus.chat.chat_tokens import ChatEncoder
from stillhouse.corpus.chat.generation import Show, TextGenerator
from stillhouse.corpus.chat.messages import Message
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
        data = data.model_copy(update={"max_len": self.context})
        self._encoder = ChatEncoder(words.tokenizer, data) if words.template else None
        self._system: list[Message] = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []

    def reply(self, text: str, most: int, temperature: float | None, show: Show) -> None:
        question: Message = {"role": "user", "content": text}
        prompt = self._with_history(question, most) if self._encoder else self.words.prompt(text)
        if not prompt or len(prompt) >= self.context:
            raise UserError(f"that is too long for this model, which reads at most {self.context:,} tokens")
        sampling: dict[str, Any] = {}
        if temperature is not None:
            sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        if not self._encoder:
            show(text)
        answer = self.words.write(self.model, prompt, min(most, self.context - len(prompt)), show, **sampling)
        self._turns += [question, {"role": "assistant", "content": answer}]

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
