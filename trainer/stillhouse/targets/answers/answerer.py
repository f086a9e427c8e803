"""Sampling answers in batches. An answer's random numbers depend on its question alone."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stillhouse.corpus.chat.generation import TextGenerator, stop_ids_of
from stillhouse.corpus.text.special_tokens import any_of
from stillhouse.engine.meters import in_halves
from stillhouse.errors import Failure
from stillhouse.models.loading import length_boundary
from stillhouse.models.widening import fp32_activations
from stillhouse.recipe.answers import Answers

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SEGMENT = 16  # tokens that are drawn before finished answers leave the batch
NOISE_OFFSETS = 2**22


@dataclass(frozen=True)
class Question:
    ids: Tensor
    room: int  # the most tokens of its answer
    seed: Sequence[int]


class NotFinite(Failure):
    pass


class Answer(NamedTuple):
    text: str  # with its special tokens, and without its stop
    is_cut: bool
    tokens: int
    ids: list[int] | None = None  # with its stop


Note = Callable[[int, int], None]  # is told how many answers of a batch are unfinished, and how many tokens they have


class Answerer:
    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        words: TextGenerator,
        settings: Answers,
        can_widen: bool = False,
    ) -> None:
        """A model that `can_widen` has fp16 weights, and gets fp32 activations for a batch that overflows."""
        from transformers import GenerationConfig

        self.model, self.device, self.words, self.settings = model, device, words, settings
        self._can_widen = can_widen
        self.stop_ids = sorted({*words.stop_ids, *([] if words.vocab_map else stop_ids_of(model))})
        # The model's own settings, such as a repetition penalty, would change what the recipe asks for.
        model.generation_config = GenerationConfig(eos_token_id=self.stop_ids or None, pad_token_id=0, use_cache=True)
        self.vocabulary = min(max(words.tokenizer.get_vocab().values()) + 1, len(model.get_output_embeddings().weight))
        # The largest of logits plus Gumbel noise is a sample. Each token takes its noise from a stretch of this table.
        noise = np.random.default_rng(0).gumbel(size=NOISE_OFFSETS + self.vocabulary).astype(np.float32)
        self._noise = torch.from_numpy(noise).to(device).unfold(0, self.vocabulary, 1)
        config = model.config.get_text_config()
        self._boundary = length_boundary(config.to_dict())
        # Some of these read their padding or mix rows, and `generate` goes on wrongly from their state after a pause.
        has_attention = hasattr(config, "num_attention_heads")
        self._is_recurrent = not has_attention or "recurrent" in getattr(config, "block_types", ())

    def answer(self, questions: list[Question], note: Note = lambda *_: None) -> list[Answer]:
        """A batch that runs out of memory is halved. So is one in which a row would change the others."""
        if len(questions) == 1 or self._go_together(questions):
            advice = "answering one prompt ran out of memory; lower answers.max_tokens or teacher.max_memory"
            return in_halves(partial(self._without_overflow, note=note), questions, advice)
        middle = len(questions) // 2
        return self.answer(questions[:middle], note) + self.answer(questions[middle:], note)

    def _without_overflow(self, questions: list[Question], note: Note) -> list[Answer]:
        """Each batch begins in plain fp16, so that its rounding does not depend on the batches before it."""
        with suppress(NotFinite) if self._can_widen else nullcontext():
            return self._batch(questions, note)
        with fp32_activations(self.model):
            return self._batch(questions, note)

    def _go_together(self, questions: list[Question]) -> bool:
        """Beyond its boundary, LongRoPE scales every row."""
        longest = max(len(question.ids) + question.room for question in questions)
        return not self._is_recurrent and (not self._boundary or longest <= self._boundary)

    def _batch(self, questions: list[Question], note: Note) -> list[Answer]:
        prompts = [question.ids for question in questions]
        ids = pad_sequence(prompts, batch_first=True, padding_side="left").to(self.device)
        mask = pad_sequence(list(map(torch.ones_like, prompts)), batch_first=True, padding_side="left").to(self.device)
        generators = [np.random.default_rng(question.seed) for question in questions]
        offsets = [
            generator.integers(NOISE_OFFSETS, size=q.room) for generator, q in zip(generators, questions, strict=True)
        ]
        answers: dict[int, Answer] = {}
        active, width, cache = list(range(len(questions))), ids.shape[1], None
        while True:
            drawn = ids.shape[1] - width
            note(len(active), drawn)
            steps = min(questions[i].room - drawn for i in active)
            steps = steps if self._is_recurrent else min(steps, SEGMENT)
            stretch = torch.from_numpy(np.stack([offsets[i][drawn : drawn + steps] for i in active]))
            output = self.model.generate(
                ids,
                attention_mask=mask,
                past_key_values=cache,
                max_new_tokens=steps,
                logits_processor=[GumbelNoise(self.settings, self._noise, stretch.to(self.device))],
                return_dict_in_generate=True,
            )
            ids, cache = output.sequences, output.past_key_values
            for i, written in zip(active, ids[:, width:].tolist(), strict=True):
                if answer := self._finished(written, questions[i]):
                    answers[i] = answer
            rows = [row for row, i in enumerate(active) if i not in answers]
            if not rows:
                return [answers[i] for i in range(len(questions))]
            mask = torch.cat([mask, mask.new_ones(len(mask), ids.shape[1] - mask.shape[1])], 1)
            if len(rows) < len(active):
                kept = torch.tensor(rows, device=self.device)
                ids, mask, active = ids[kept], mask[kept], [active[row] for row in rows]
                if cache is not None:
                    cache.reorder_cache(kept)

    def _finished(self, ids: list[int], question: Question) -> Answer | None:
        length = next((place for place, token in enumerate(ids) if token in self.stop_ids), len(ids))
        if length == len(ids) < question.room and not self.words.stop_strings:
            return None
        text_of = partial(self.words.written_after, question.ids[-1:].tolist())
        text, any_stop = text_of(ids[:length]), any_of(self.words.stop_strings)
        if spelled := any_stop.search(text):
            length = bisect_left(range(length), True, key=lambda count: bool(any_stop.search(text_of(ids[:count]))))
            return Answer(text[: spelled.start()], False, length, ids[:length])
        if length < len(ids):
            # An export stops at its template's tokens, so the student learns one of those.
            stop = [ids[length]] if ids[length] in self.words.stop_ids else self.words.stop_ids[:1]
            return Answer(text, False, length + 1, ids[:length] + stop)
        # The limit may fall inside a character.
        return Answer(text.rstrip("\ufffd"), True, length, ids) if length >= question.room else None


class GumbelNoise:
    """A logits processor, after which greedy decoding takes a sample."""

    def __init__(self, settings: Answers, noise: Tensor, offsets: Tensor) -> None:
        """`offsets` is [rows, steps], and says which row of `noise` each token takes."""
        from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

        self.temperature, self.noise, self.offsets = settings.temperature, noise, iter(offsets.T)
        self.filters = LogitsProcessorList()
        if settings.top_k:
            self.filters.append(TopKLogitsWarper(settings.top_k))
        if settings.top_p < 1:
            self.filters.append(TopPLogitsWarper(settings.top_p))

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        logits = logits[:, : self.noise.shape[1]]  # the rows beyond the tokenizer's are padding
        if not logits.amax(1).isfinite().all():
            raise NotFinite("the model gives NaN or inf while answering; set answers.precision=fp32")
        if not self.temperature:
            return logits
        return self.filters(ids, logits / self.temperature) + self.noise[next(self.offsets)]
