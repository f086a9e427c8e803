"""A chat's token ids and their loss weights."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from stillhouse.corpus.chat import probes
from stillhouse.corpus.chat.adapting import adapt
from stillhouse.corpus.chat.chats import Chat
from stillhouse.corpus.chat.escaping import PRIVATE_USE, TYPED, Escaper
from stillhouse.corpus.chat.messages import Message
from stillhouse.corpus.chat.spans import Span, SpanFinder
from stillhouse.corpus.chat.template import CHATML_MARKERS, Template
from stillhouse.corpus.text.special_tokens import any_of
from stillhouse.errors import BadRecord, UserError
from stillhouse.files import storage
from stillhouse.recipe.data import Data

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
TYPED_CONTROLS = "control tokens encoded as text"
CUT_ANSWERS = "answers that were cut at a limit, and are not taught to stop there"
GENERATED = "generated_tokens"  # the key under which the answers stage hands over what a model wrote
PIECE = 2**15  # characters that are tokenised at once, to see whether a long chat can fit
SLACK = 64  # tokens that cutting a text into pieces may add, for each cut


@dataclass
class Rendered:
    text: str
    spans: list[Span]
    escaped: bool  # whether the text has stand-ins for control tokens, so that the `Escaper` must encode it
    counts: Counter[str]  # of whatever is unusual about the chat
    is_far_too_long: bool = False  # then it has no spans, and must not be encoded
    tokens: tuple[list[int], np.ndarray] | None = None  # ids and weights that are known already, in place of the text


def with_proof(prompt: list[int], answer: object) -> dict[str, object]:
    """What a record holds under GENERATED: an answer's ids, and a fingerprint that ties them to their prompt's."""
    return {"ids": answer, "proof": storage.fingerprint([prompt, answer])}


class ChatEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, data: Data) -> None:
        self.data, self.backend = data, tokenizer.backend_tokenizer
        self.template = Template(tokenizer, data.date)
        self.spans = SpanFinder(self.template)
        markers = self.template.markers
        _refuse_markers(data.own_tokens, self.template)
        stop_tokens = [stop for stop in markers.stops if stop in markers.controls]
        self.endings = tuple(filter(None, (*END_OF_TEXT, markers.answer_end, *stop_tokens)))
        # A message could also forge a marker that the tokenizer spells with several ordinary tokens.
        spelled = CHATML_MARKERS if markers.answer_end in CHATML_MARKERS else ()
        self.controls = sorted({*markers.controls, *spelled} - set(data.own_tokens))
        self._numbers = {token: number for number, token in enumerate(self.controls)}
        self._any_control = any_of([*self.controls, *data.own_tokens])

    def render(self, chat: Chat) -> Rendered:
        """Renders a chat and finds its trained spans."""
        counts: Counter[str] = Counter()
        tidied = self._tidied(chat, counts)
        adapted = self._adapted(tidied, counts)
        text = self.template.render(adapted.messages, adapted.tools)
        if self._is_far_too_long(text, counts[TYPED_CONTROLS]):
            return Rendered(text, [], False, counts, is_far_too_long=True)
        text, spans = self.spans.find(adapted, text, counts)
        if chat.is_cut and adapted.weights[-1]:
            counts[CUT_ANSWERS] += 1
            text, spans = self._without_last_stop(text, spans)
        return self._escaped(tidied, text, spans, counts)

    def question(self, messages: list[Message], tools: Any = None) -> list[int] | None:
        """The ids that ask a model for the next answer. None if they are far beyond `max_len`."""
        counts: Counter[str] = Counter()
        tidied = self._tidied(Chat(messages, [0.0] * len(messages), tools or []), counts)
        adapted = self._adapted(tidied, counts)
        text = self.template.render(adapted.messages, adapted.tools, prompt=True)
        if self._is_far_too_long(text, counts[TYPED_CONTROLS]):
            return None
        return self.encode([self._escaped(tidied, text, [], counts)])[0][0]

    def as_generated(self, chat: Chat, generated: object) -> Rendered | None:
        """The chat with the very ids that a model wrote as its last answer, if it wrote them after our prompt."""
        prompt = self.question(chat.messages[:-1], chat.tools)
        if not (prompt and isinstance(generated, dict) and generated == with_proof(prompt, generated.get("ids"))):
            return None
        ids = prompt + generated["ids"]
        weights = (np.arange(len(ids)) >= len(prompt)).astype(np.float32)
        return Rendered("", [], False, Counter({CUT_ANSWERS: int(chat.is_cut)}), tokens=(ids, weights))

    def _adapted(self, chat: Chat, counts: Counter[str]) -> Chat:
        """The chat as the template gets it, with the control tokens in its texts hidden."""

        def hide(match: re.Match[str]) -> str:
            if match.group() not in self._numbers:
                return match.group()
            counts[TYPED_CONTROLS] += 1
            return chr(TYPED + self._numbers[match.group()])

        messages, tools = _map_strings([chat.messages, chat.tools], lambda text: self._any_control.sub(hide, text))
        return adapt(Chat(messages, chat.weights, tools), self.template)

    def _escaped(self, chat: Chat, text: str, spans: list[Span], counts: Counter[str]) -> Rendered:
        if not counts[TYPED_CONTROLS]:
            return Rendered(text, spans, False, counts)
        if PRIVATE_USE.search(json.dumps([chat.messages, chat.tools], ensure_ascii=False, default=str)):
            raise BadRecord("the chat has both a control token and characters from U+F0000 on; remove either")
        return Rendered(*self._swapped(text, spans), True, counts)

    def _without_last_stop(self, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        start, end, weight = spans[-1]
        stop = next((stop for stop in self.template.markers.stops if text.endswith(stop, start, end)), "")
        text = text[: end - len(stop)].rstrip()
        return text, [*spans[:-1], (start, len(text), weight)]

    def _tidied(self, chat: Chat, counts: Counter[str]) -> Chat:
        """The chat without end markers of the data's own, and with no weight on its empty answers."""
        messages, weights = [dict(message) for message in chat.messages], list(chat.weights)
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            message["content"] = self._without_endings(message["content"])
            if self.data.reasoning == "inline" and "reasoning_content" in message:
                reasoning = message.pop("reasoning_content").strip()
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
            if not (message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"}):
                counts["empty assistant turns"] += 1
                weights[turn] = 0.0
        return Chat(messages, weights, chat.tools)

    def _without_endings(self, content: str) -> str:
        """Strips the end markers that the data wrote after an answer, since the template adds its own."""
        kept = end = len(content)
        while end:
            ending = next((marker for marker in self.endings if content.endswith(marker, 0, end)), None)
            if ending:
                kept = end = end - len(ending)
            elif content[end - 1].isspace():
                end -= 1
            else:
                break
        return content[:kept]

    def _is_far_too_long(self, text: str, hidden: int) -> bool:
        """Whether a long text surely passes max_len. Tokenising it whole would take 200 bytes for each character."""
        if len(text) <= 2 * PIECE:
            return False
        tokens = -3 * hidden  # a hidden control token is four bytes, and may become a single token
        for start in range(0, len(text), PIECE):
            tokens += len(self.backend.encode(text[start : start + PIECE], add_special_tokens=False)) - SLACK
            if max(tokens, hidden) > self.data.max_len:
                return True
        return False

    def _swapped(self, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """The text as the `Escaper` encodes it, and the spans in that text."""
        edges = sorted({0, len(text), *(edge for start, end, _ in spans for edge in (start, end))})
        pieces = [self.escaper.swap(text[start:end]) for start, end in pairwise(edges)]
        moved = dict(zip(edges, accumulate(map(len, pieces), initial=0), strict=True))
        return "".join(pieces), [(moved[start], moved[end], weight) for start, end, weight in spans]

    def encode(self, batch: list[Rendered]) -> list[tuple[list[int], np.ndarray]]:
        """Each chat's ids and loss weights, both [L]. A token is trained if any of it lies in a span."""
        results = []
        texts = ["" if chat.is_far_too_long else chat.text for chat in batch]
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)
        for chat, encoding in zip(batch, encodings, strict=True):
            if chat.tokens:
                results.append(chat.tokens)
                continue
            ids, offsets = self.escaper.encode(chat.text) if chat.escaped else (encoding.ids, encoding.offsets)
            starts, ends = np.array(offsets).reshape(-1, 2).T.copy()
            weights = np.zeros(len(ids), np.float32)
            for start, end, weight in chat.spans:
                weights[ends.searchsorted(start, "right") : starts.searchsorted(end)] = weight
            weights[:1] = 0  # nothing comes before the first token to predict it from
            results.append((ids, weights))
        return results

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self.backend, self.controls, self.data.own_tokens)


def _refuse_markers(own_tokens: list[str], template: Template) -> None:
    """A token that opens or closes turns cannot be the data's own."""
    chat = [probes.QUESTION, probes.ANSWER, probes.SECOND_QUESTION]
    structure = [template.attempt(chat), template.attempt([probes.SYSTEM, probes.QUESTION]), *template.markers.stops]
    for token in own_tokens:
        if "think" not in token and any(token in text for text in structure):
            raise UserError(
                f"data.own_tokens: the chat template marks turns with {token!r}, so a message could forge a turn with "
                "it; remove it. Text that is already formatted belongs in a `text` column"
            )


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(name): _map_strings(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
