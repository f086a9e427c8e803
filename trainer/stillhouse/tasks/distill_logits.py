"""`distill_logits`: the teacher's whole next-token distribution, from its cached hidden states and its head."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stillhouse.corpus.examples import Corpus, Example, in_one_row
from stillhouse.engine.precision import DTYPES
from stillhouse.errors import UserError
from stillhouse.models import losses
from stillhouse.models.head import Head, TokenLoss
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.models.vocab_map import VocabMap
from stillhouse.targets.cache import TargetCache
from stillhouse.tasks import student
from stillhouse.tasks.causal_lm import CausalLm
from stillhouse.tasks.teaching import open_targets
from stillhouse.tasks.tokens import check_ids


class DistillLogits(CausalLm):
    FIGURES = ("loss", "kl", "top1", "cross_entropy")

    @cached_property
    def cache(self) -> TargetCache:
        return open_targets(self.recipe, self.device, lambda tokens: self._teacher_ids(tokens.tokenizer))

    @cached_property
    def _teachers_tokenizer(self) -> Any:
        folder = self.cache.tokenizer_folder
        return load_tokenizer(folder, trust_remote_code=self.recipe.teacher.trust_remote_code) if folder else None

    @cached_property
    def tokenizer(self) -> Any:
        """The student's own, but with the chat template that it has been trained on."""
        ours, theirs = self.own_tokenizer, self._teachers_tokenizer
        if not (ours and theirs):
            return ours or theirs
        if self._kept is None and theirs.get_vocab() != ours.get_vocab():
            return theirs  # they differ in added tokens, and the student has learned the teacher's
        ours.chat_template = theirs.chat_template
        return ours

    @cached_property
    def config(self) -> Any:
        vocabulary = self.cache.meta["teacher"]["config"].get("vocab_size") or len(self.cache.head().weight)
        return student.student_config(self.recipe, self.tokenizer, vocabulary)

    @property
    def teacher_width(self) -> int:
        return self.cache.meta["width"]

    def _teacher_ids(self, theirs: Any) -> Tensor | None:
        """For a trimmed student, the teacher's id of each of its tokens. None where the ids are the same."""
        ours = self.own_tokenizer
        difference = ours and theirs and student.vocabulary_difference(theirs, ours)
        if self.recipe.model.vocab_map and not difference:
            old = VocabMap(self.recipe.model.vocab_map, ours or theirs).new_to_old
        elif (
            difference
            and not self.recipe.model.vocab_map
            and ours.get_vocab().keys() <= (known := theirs.get_vocab()).keys()
        ):
            old = {i: known[token] for token, i in ours.get_vocab().items()}
        elif difference:
            raise student.refuse_vocabulary(self.recipe, difference)
        else:
            return None
        if max(old) != len(old) - 1:
            raise UserError("the student's token ids have gaps, so they cannot be matched with the teacher's")
        return torch.tensor([old[i] for i in range(len(old))])

    @cached_property
    def _kept(self) -> Tensor | None:
        return self._teacher_ids(self._teachers_tokenizer)

    @cached_property
    def corpus(self) -> Corpus:
        cache, kept = self.cache, self._kept
        if kept is None:
            corpus = cache.corpus()
        else:
            new_ids = torch.full((max(cache.meta["largest_id"], int(kept.max())) + 1,), -1)
            new_ids[kept] = torch.arange(len(kept))
            if found := cache.first_use(new_ids < 0):
                token = (
                    self._teachers_tokenizer.convert_ids_to_tokens(found[1]) if self._teachers_tokenizer else found[1]
                )
                raise UserError(
                    f"{found[0]}: the trimmed student lacks the token {token!r}; "
                    "run trim-vocab on this data, without --size"
                )
            corpus = replace(
                cache.corpus(lambda _, example: replace(example, ids=new_ids[example.ids])), largest_id=len(kept) - 1
            )
        check_ids(corpus, self.config, "the student")
        student.check_context(corpus, self.config)
        return corpus

    @cached_property
    def _teachers_head(self) -> Head:
        rows = slice(self.config.get_text_config().vocab_size) if self._kept is None else self._kept
        return self.cache.head().apply(lambda x: x[rows].to(self.device, DTYPES[self.recipe.train.precision]))

    def _loss(self, examples: list[Example], targets: Tensor) -> TokenLoss:
        hidden = in_one_row((example.y for example in examples), self.device)
        return losses.distillation(targets, hidden, self._teachers_head, self.recipe.distill)
