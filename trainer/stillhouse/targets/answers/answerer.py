"""Sampling answers in batches. An answer's random numbers depend on its question alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stillhouse.corpus.chat.generation import TextGenerator
from stillhouse.errors import Failure
from stillhouse.recipe.schema import Answers
from stillhouse.targets.teacher import Teacher, length_boundary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SEGMENT = 16  # tokens that are drawn before finished answers leave the batch
NOISE_OFFSETS = 2**22


@dataclass(frozen=True)
class Question:
    ids: Tensor
    room: int  # the most tokens of its answer
    seed: Sequence[int]


class Answer(NamedTuple):
    text: str
    is_cut: bool
    tokens: int


class Answerer:
    def __init__(self, loaded: Teacher, tokenizer: PreTrainedTokenizerFast, settings: Answers) -> None:
        from transformers import GenerationConfig

        model, device = loaded.model, loaded.device
        self.model, self.settings, self.device = model, settings, device
        self._loaded = loaded  # it owns the folder of offloaded weights
        self.words = TextGenerator(tokenizer, None, chats=True)
        own_stops = torch.tensor(model.generation_config.eos_token_id or [], dtype=torch.long).view(-1).tolist()
        self.stop_ids = sorted({*self.words.stop_ids, *own_stops})
        # The model's own settings, such as a repetition penalty, would change what the recipe asks for.
        model.generation_config = GenerationConfig(eos_token_id=self.stop_ids or None, pad_token_id=0, use_cache=True)
        self.vocabulary = min(max(tokenizer.get_vocab().values()) + 1, len(model.get_output_embeddings().weight))
        # The largest of logits plus Gumbel noise is a sample. Each token takes its noise from a stretch of this table.
        noise = np.random.default_rng(0).gumbel(size=NOISE_OFFSETS + self.vocabulary).astype(np.float32)
        self._noise = torch.from_numpy(noise).to(device).unfold(0, self.vocabulary, 1)
        self._boundary = length_boundary(model.config.get_text_config().to_dict())

    def answer(self, questions: list[Question]) -> list[Answer]:
        """A batch that runs out of memory is halved. So is one in which LongRoPE would let a row change the others."""
        longest = max(len(question.ids) + question.room for question in questions)
        if len(questions) == 1 or not self._boundary or longest <= self._boundary:
            try:
                return self._batch(questions)
            except torch.OutOfMemoryError:
                if len(questions) == 1:
                    raise Failure(
                        "answering one prompt ran out of memory; lower answers.max_tokens or teacher.max_memory"
                    ) from None
        return self.answer(questions[: len(questions) // 2]) + self.answer(questions[len(questions) // 2 :])

    def _batch(self, questions: list[Question]) -> list[Answer]:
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
            steps = min(SEGMENT, *(questions[i].room - drawn for i in active))
            stretch = torch.from_numpy(np.stack([offsets[i][drawn : drawn + steps] for i in active]))
            output = self.model.generate(
                ids,
                attention_mask=mask,
                past_key_values=cache,
                max_new_tokens=steps,
                logits_processor=[Sampler(self.settings, self._noise, stretch.to(self.device))],
                return_dict_in_generate=True,
            )
            ids, cache = output.sequences, output.past_key_values
            for i, written in zip(active, ids[:, width:].tolist(), strict=True):
                if answer := self._finished(written, questions[i].room):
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

    def _finished(self, ids: list[int], room: int) -> Answer | None:
        length = next((place for place, token in enumerate(ids) if token in self.stop_ids), len(ids))
        if length == len(ids) < room and not self.words.stop_strings:
            return None
        text = whole = self.words.decode(ids[:length])
        for marker in self.words.stop_strings:
            text = text.partition(marker)[0]
        if length < len(ids) or text != whole:
            return Answer(text.strip(), False, min(length + 1, len(ids)))
        # The limit may fall inside a character.
        return Answer(text.rstrip("\ufffd").strip(), True, length) if length >= room else None


class Sampler:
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
            raise Failure("the model gives NaN or inf while answering; set answers.precision=fp32")
        if not self.temperature:
            return logits
        return self.filters(ids, logits / self.temperature) + self.noise[next(self.offsets)]
