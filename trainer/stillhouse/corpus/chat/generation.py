"""Generating with a trained language model."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stillhouse.corpus.chat.template import Template
from stillhouse.corpus.examples import Example
from stillhouse.models import loading
from stillhouse.models.refusing import refusing
from stillhouse.models.vocab.vocab_map import VocabMap

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast

Show = Callable[[str], object]


def stop_ids_of(model: PreTrainedModel) -> list[int]:
    """Where the model's own generation settings stop."""
    ids = model.generation_config.eos_token_id
    with refusing("the eos_token_id of the model's generation settings"):
        return [] if ids is None else torch.tensor(ids, dtype=torch.long).view(-1).tolist()


class TextGenerator:
    """Formats prompts for the model, and finds where its answers end."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, vocab_map: VocabMap | None, chats: bool, date: str | None = None
    ) -> None:
        self.tokenizer, self.vocab_map = tokenizer, vocab_map
        self.template = Template(tokenizer, date) if chats else None
        stop_ids: list[int | None] = []
        self.stop_strings: list[str] = []  # a marker of several tokens must be found in the text, not by id
        self.stops = self.template.markers.stops if self.template else []
        for marker in self.stops:
            ids = tokenizer(marker, add_special_tokens=False).input_ids
            if len(ids) > 1:
                self.stop_strings.append(marker)
            else:
                stop_ids += ids
        self.stop_ids = self.model_ids([*stop_ids, tokenizer.eos_token_id])

    def model_ids(self, ids: list[int | None]) -> list[int]:
        """The model's ids for these tokenizer ids, without None, duplicates and tokens that were trimmed away."""
        kept = [i for i in ids if i is not None]
        if self.vocab_map:
            old_to_new = self.vocab_map.old_to_new
            kept = [old_to_new[i] for i in kept if i in old_to_new]
        return list(dict.fromkeys(kept))

    def decode(self, ids: list[int], special: bool = False) -> str:
        ids = self.vocab_map.decode(ids) if self.vocab_map else ids
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def written_after(self, prompt: list[int], ids: list[int]) -> str:
        """The text of ids that follow a prompt. In a chat it has their special tokens, which may mark its parts."""
        special, last = bool(self.template), prompt[-1:]  # a first space depends on the token before it
        return self.decode(last + ids, special)[len(self.decode(last, special)) :]

    def trained_bytes(self, example: Example) -> float:
        """The UTF-8 size of the trained text, by its loss weights, without the markers that end turns."""
        assert example.weights is not None
        ids, total, start = example.ids.tolist(), 0.0, 1
        weights, lengths = example.weights[1:].unique_consecutive(return_counts=True)
        for weight, length in zip(weights.tolist(), lengths.tolist(), strict=True):
            if weight:  # a stretch is decoded behind the token before it, as spaces depend on that
                before, text = self.decode(ids[start - 1 : start]), self.decode(ids[start - 1 : start + length])
                for marker in self.stop_strings:
                    text = text.removesuffix(marker)
                total += weight * (len(text.encode()) - len(before.encode()))
            start += length
        return total

    def as_the_models(self, ids: list[int]) -> list[int]:
        return self.vocab_map.encode(ids) if self.vocab_map else ids

    def prompt(self, text: str) -> list[int]:
        if self.template:
            text = self.template.render([{"role": "user", "content": text}], prompt=True)
        return self.as_the_models(self.first_ids + self.tokenizer(text, add_special_tokens=False).input_ids)

    @property
    def first_ids(self) -> list[int]:
        """In training, each document began with the BOS. As text it would change how the first word is split."""
        return [] if self.template or self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]

    def answer(self, model: PreTrainedModel, text: str, most: int) -> str:
        """The greedy continuation of `text`, of at most `most` tokens."""
        prompt = self.prompt(text)
        context = loading.context_length(model.config) or len(prompt) + most
        room = min(most, context - len(prompt))
        if room < 1 or not prompt:
            return "(the prompt is empty, or fills the model's context)"
        return self.write(model, prompt, room, do_sample=False)

    def write(
        self, model: PreTrainedModel, prompt: list[int], most: int, show: Show | None = None, **settings: Any
    ) -> str:
        """Generates up to a stop. `show` gets each piece of the text as soon as it is certain."""
        shown, stops = 0, {*self.stop_ids, *stop_ids_of(model)}

        def text_of(ids: Tensor) -> str:
            return self.written_after(prompt, [i for i in ids[0, len(prompt) :].tolist() if i not in stops])

        def ended(ids: Tensor, *_: object, **__: object) -> Tensor:
            nonlocal shown
            if show and len(text := self._certain(self._up_to_a_stop(text_of(ids)))) > shown:
                show(text[shown:])
                shown = len(text)
            written = self.decode(ids[0, len(prompt) :].tolist(), special=True) if self.stop_strings else ""
            return torch.tensor([any(marker in written for marker in self.stop_strings)], device=ids.device)

        ids = torch.tensor([prompt], device=model.device)
        settings |= {
            "use_cache": True,
            "return_dict_in_generate": False,
            "eos_token_id": sorted(stops) or None,
            "stop_strings": None,
            "stopping_criteria": [ended],
        }
        with refusing("the model cannot generate with its settings"):
            output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, **settings)
        text = self._up_to_a_stop(text_of(output))
        if show:
            show(text[shown:])
        return text

    def _up_to_a_stop(self, text: str) -> str:
        for marker in self.stops:
            text = text.partition(marker)[0]
        return text

    def _certain(self, text: str) -> str:
        """Without an end that may be the first part of a character, or of a stop."""
        beginnings = [marker[:length] for marker in self.stop_strings for length in range(1, len(marker))]
        text = text.rstrip("\ufffd")
        return min([text, *map(text.removesuffix, beginnings)], key=len)
