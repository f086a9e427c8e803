"""A chat's token ids and their loss weights."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from stillhouse.corpus.chat.chats import Chat
from stillhouse.corpus.chat.template import CHATML_MARKERS, Template
from stillhouse.errors import BadRecord

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
# A control token that is typed in a message must be encoded as ordinary text. Private-use characters tell it apart from
# the template's own. While the template renders, a typed token is hidden as chr(TYPED + its number). Afterwards the
# template's control tokens become chr(REAL + their number), and the typed ones turn back into text.
TYPED, REAL, BREAK = 0xF0000, 0x100000, "\U0010ffe0"
PRIVATE_USE = re.compile(f"[{chr(TYPED)}-\U0010ffff]")


@dataclass
class Rendered:
    text: str
    spans: list[tuple[int, int, float]]  # first character, end, weight
    escaped: bool  # whether the text has stand-ins for control tokens, so that `_Escaper` must encode it


class ChatEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, counts: Counter[str]) -> None:
        self.template, self.counts = Template(tokenizer), counts
        self.backend = tokenizer.backend_tokenizer
        self.endings = tuple(filter(None, (*END_OF_TEXT, tokenizer.eos_token, self.template.end_marker)))
        # A message could also forge a marker that the tokenizer spells with several ordinary tokens.
        spelled = CHATML_MARKERS if self.template.end_marker in CHATML_MARKERS else ()
        self.controls = sorted({*self.template.controls, *spelled}, key=lambda token: (-len(token), token))
        self._numbers = {token: number for number, token in enumerate(self.controls)}
        self._any_control = re.compile("|".join(map(re.escape, self.controls)) or "(?!)")

    def render(self, chat: Chat, count: bool = True) -> Rendered:
        """Renders a chat and finds its trained spans. With `count`, anything unusual is added to `counts`."""
        counts = self.counts if count else Counter()
        messages, weights = [dict(message) for message in chat.messages], list(chat.weights)
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                message["content"] = self._without_endings(message["content"])
                if not (message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"}):
                    counts["empty assistant turns"] += 1
                    weights[turn] = 0.0

        typed: list[str] = []

        def hide(match: re.Match[str]) -> str:
            typed.append(match.group())
            return chr(TYPED + self._numbers[match.group()])

        written = [messages, chat.tools]
        messages, tools = _map_strings(written, lambda text: self._any_control.sub(hide, text))
        counts["control tokens encoded as text"] += len(typed)
        chat = self.template.adapt(Chat(messages, weights, tools))
        text = self.template.render(chat.messages, chat.tools)
        trained = [(turn, weight) for turn, weight in enumerate(chat.weights) if weight]
        spans = [(*self.template.span(chat, text, turn), weight) for turn, weight in trained]
        for turn, _ in trained:
            parts = (chat.messages[turn].get(name, "").strip() for name in ("content", "reasoning_content"))
            is_rewritten = any(part not in text for part in parts)
            counts["trained turns that the chat template shortens or rewrites"] += is_rewritten
        if typed:
            if PRIVATE_USE.search(json.dumps(written, ensure_ascii=False, default=str)):
                raise BadRecord("the chat has both a control token and characters from U+F0000 on; remove either")
            swap = self.escaper.swap
            spans = [(len(swap(text[:start])), len(swap(text[:end])), weight) for start, end, weight in spans]
            text = swap(text)
        return Rendered(text, spans, bool(typed))

    def _without_endings(self, content: str) -> str:
        """Strips the end markers that the data wrote after an answer, since the template adds its own."""
        while True:
            stripped = content.rstrip()
            ending = next((end for end in self.endings if stripped.endswith(end)), None)
            if not ending:
                return content
            content = stripped.removesuffix(ending)

    def encode(self, batch: list[Rendered]) -> list[tuple[list[int], np.ndarray]]:
        """Each chat's ids and loss weights, both [L]. A token is trained if any of it lies in a span."""
        results = []
        encodings = self.backend.encode_batch([chat.text for chat in batch], add_special_tokens=False)
        for chat, encoding in zip(batch, encodings, strict=True):
            ids, offsets = self.escaper.encode(chat.text) if chat.escaped else (encoding.ids, encoding.offsets)
            starts, ends = np.array(offsets).reshape(-1, 2).T
            weights = np.zeros(len(ids), np.float32)
            for start, end, weight in chat.spans:
                weights[(ends > start) & (starts < end)] = weight
            weights[:1] = 0  # nothing comes before the first token to predict it from
            results.append((ids, weights))
        return results

    @cached_property
    def escaper(self) -> _Escaper:
        return _Escaper(self.backend, self.controls)


class _Escaper:
    """A copy of the tokenizer that reads control tokens as text, and private-use stand-ins as the real ones."""

    def __init__(self, backend: Tokenizer, controls: list[str]) -> None:
        self.plain = Tokenizer.from_str(backend.to_str())
        self.plain.encode_special_tokens = True
        real = {token.content: (i, token) for i, token in backend.get_added_tokens_decoder().items() if token.special}
        self._stand_ins = {text: chr(REAL + number) for number, text in enumerate(controls) if text in real}
        self._any_real = re.compile("|".join(map(re.escape, self._stand_ins)) or "(?!)")
        added = [
            AddedToken(char, lstrip=real[text][1].lstrip, rstrip=real[text][1].rstrip, normalized=False)
            for text, char in self._stand_ins.items()
        ]
        self.plain.add_tokens([*added, AddedToken(BREAK, normalized=False)])
        self._real_ids = {self.plain.token_to_id(char): real[text][0] for text, char in self._stand_ins.items()}
        self._typed = {}
        for number, text in enumerate(controls):
            # If a typed marker would get the same ids as the real one, a BREAK between its characters forces other ids.
            same = text not in real or real[text][0] in self.plain.encode(text, add_special_tokens=False).ids
            self._typed[TYPED + number] = BREAK.join(text) if same else text

    def swap(self, text: str) -> str:
        """Replaces the real control tokens with their stand-ins, and turns the hidden typed ones back into text."""
        return self._any_real.sub(lambda match: self._stand_ins[match.group()], text).translate(self._typed)

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids and character offsets of a swapped text, with the real ids for stand-ins and without the BREAKs."""
        encoding = self.plain.encode(text, add_special_tokens=False)
        gap = self.plain.token_to_id(BREAK)
        kept = [
            (self._real_ids.get(i, i), span) for i, span in zip(encoding.ids, encoding.offsets, strict=True) if i != gap
        ]
        return [i for i, _ in kept], [span for _, span in kept]


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(name): _map_strings(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
