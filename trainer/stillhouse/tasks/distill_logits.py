"""`distill_logits`: the teacher's whole next-token distribution, from its cached hidden states and its head."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stillhouse import console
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
from stillhouse.tasks.tokens import Tokens, check_ids, config_of


class DistillLogits(CausalLm):
    FIGURES = ("loss", "kl", "top1", "cross_entropy")

    @cached_property
    def cache(self) -> TargetCache:
        return open_targets(self.recipe, self.device, self._rehearse)

    def _rehearse(self, tokens: Tokens) -> None:
        """Makes every check that needs no teacher, on a copy of this task that has the tokens in place of the cache."""
        trial = DistillLogits(self.recipe.model_copy(deep=True), torch.device("cpu"))
        trial._teachers_tokenizer = tokens.tokenizer
        trial._teachers_vocabulary = config_of(self.recipe.teacher).get_text_config().vocab_size
        new_ids = trial._new_ids(tokens.corpus.largest_id)
        if new_ids is None:
            check_ids(tokens.corpus, trial.config, "the student")
        else:
            for example in (part[i] for part in tokens.corpus.splits.values() for i in range(len(part))):
                if len(lacking := example.ids[new_ids[example.ids] < 0]):
                    raise trial._lacks(example.source, int(lacking[0]))
        student.check_context(tokens.corpus, trial.config)
        self.before_teacher(tokens, trial.config)
        trial.recipe.train.precision = "bf16" if self.recipe.model.lora else "fp32"  # a frozen model takes half
        with console.silenced():
            trial.build()
            trial.prove()

    @cached_property
    def _teachers_vocabulary(self) -> int:
        return self.cache.meta["teacher"]["config"].get("vocab_size") or len(self.cache.head().weight)

    def _vocabulary(self) -> int:
        return self._teachers_vocabulary

    def loss_settings(self) -> list[Any]:
        return [self.recipe.task, self.cache.meta["identity"]["weights"], self.recipe.distill.model_dump()]

    @cached_property
    def _teachers_tokenizer(self) -> Any:
        folder = self.cache.tokenizer_folder
        return load_tokenizer(folder, trust_remote_code=self.recipe.teacher.trust_remote_code) if folder else None

    @cached_property
    def tokenizer(self) -> Any:
        """The student's own, but with the chat template that it has been trained on."""
        if self.kept:
            return self.kept.tokenizer
        ours, theirs = self.own_tokenizer, self._teachers_tokenizer
        if not (ours and theirs):
            return ours or theirs
        if self._trimmed is None and theirs.get_vocab() != ours.get_vocab():
            return theirs  # they differ in added tokens, and the student has learned the teacher's
        ours.chat_template = theirs.chat_template
        return ours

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
    def _trimmed(self) -> Tensor | None:
        return self._teacher_ids(self._teachers_tokenizer)

    def _new_ids(self, largest_id: int) -> Tensor | None:
        """For a trimmed student, its id for each of the teacher's, or -1."""
        if (teachers := self._trimmed) is None:
            return None
        new_ids = torch.full((max(largest_id, int(teachers.max())) + 1,), -1)
        new_ids[teachers] = torch.arange(len(teachers))
        return new_ids

    def _lacks(self, source: str, token_id: int) -> UserError:
        token = self._teachers_tokenizer.convert_ids_to_tokens(token_id) if self._teachers_tokenizer else token_id
        return UserError(
            f"{source}: the trimmed student lacks the token {token!r}; run trim-vocab on this data, without --size"
        )

    @cached_property
    def corpus(self) -> Corpus:
        cache = self.cache
        if (new_ids := self._new_ids(cache.meta["largest_id"])) is None:
            corpus = cache.corpus()
        else:
            if found := cache.first_use(new_ids < 0):
                raise self._lacks(*found)
            corpus = cache.corpus(lambda _, example: replace(example, ids=new_ids[example.ids]))
            corpus = replace(corpus, largest_id=int(new_ids.max()))
        check_ids(corpus, self.config, "the student")
        student.check_context(corpus, self.config)
        return corpus

    @cached_property
    def _teachers_head(self) -> Head:
        rows = slice(self.config.get_text_config().vocab_size) if self._trimmed is None else self._trimmed
        return self.cache.head().apply(lambda x: x[rows].to(self.device, DTYPES[self.recipe.train.precision]))

    def _loss(self, examples: list[Example], targets: Tensor) -> TokenLoss:
        hidden = in_one_row((example.y for example in examples), self.device)
        return losses.distillation(targets, hidden, self._teachers_head, self.recipe.distill)
