"""The teacher's next-token distribution, from its cached hidden states and its head, or from samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stillhouse.corpus.examples import Corpus
from stillhouse.engine.precision import DTYPES
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.models import loading
from stillhouse.models.footprint import Footprint
from stillhouse.models.kernels.classes import Classes
from stillhouse.models.kernels.distillation import Distillation
from stillhouse.models.kernels.distributions import Distributions, Exact, Sampled
from stillhouse.models.kernels.head import TokenLoss
from stillhouse.models.vocab.vocab_map import VocabMap
from stillhouse.recipe.roles import CHATS
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.dates import students_date
from stillhouse.stages.first_model import check_ids
from stillhouse.stages.prepared import Prepared
from stillhouse.targets import sampling
from stillhouse.tasks import student
from stillhouse.tasks.base import Measure, Metrics
from stillhouse.tasks.causal_lm import CausalLm
from stillhouse.tasks.distill_logits.alignment import Side, shared_classes
from stillhouse.tasks.distill_logits.other_family import students_corpus
from stillhouse.tasks.distill_logits.recipe import DistillLogitsRecipe
from stillhouse.tasks.inputs import Inputs
from stillhouse.tasks.next_token import TokenBatch

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

LOGIT_BUFFERS = {"forward_kl": 5, "reverse_kl": 6, "jsd": 9}
SAMPLED_BUFFERS, POOLING_BUFFERS = 3, 3


class DistillLogits(CausalLm):
    Recipe = DistillLogitsRecipe
    metric_names: tuple[str, ...] = ("loss", "kl", "top1", "cross_entropy")
    higher_is_better = (*CausalLm.higher_is_better, "top1", "matched")

    recipe: DistillLogitsRecipe
    _classes: tuple[Classes, Classes] | None = None  # the teacher's and the student's, if their families differ

    @classmethod
    def gather_inputs(cls, prepared: Prepared) -> Inputs:
        recipe, theirs = prepared.recipe, prepared.tokenizer
        inputs, ours = super().gather_inputs(prepared), student.own_tokenizer(recipe)
        if ours and _is_of_another_family(recipe, theirs, ours):
            inputs = replace(inputs, tokenizer=ours, vocabulary=len(ours))
        else:
            inputs = replace(inputs, tokenizer=_exported_tokenizer(recipe, theirs, ours))
        return replace(inputs, targets=prepared.known_of_targets())

    def read(self, prepared: Prepared) -> Corpus:
        self.recipe.require_served()  # the storage may be known only from the cache
        self._cache, self._teachers_size, corpus = prepared.cache, prepared.vocabulary, prepared.corpus
        size, ours = self.config.get_text_config().vocab_size, student.own_tokenizer(self.recipe)
        # The rows of the teacher's head that are compared: for one family, those of the student's tokens in order.
        self._rows = torch.arange(min(size, prepared.vocabulary))
        if _is_of_another_family(self.recipe, prepared.tokenizer, ours):
            chats = self.recipe.data_kind == CHATS
            sides = Side(prepared.tokenizer, chats, is_teacher=True), Side(self.tokenizer, chats, is_teacher=False)
            self.recipe = self.recipe.updated(
                {"data.date": students_date(self.recipe.data, self.tokenizer) if chats else None}
            )
            corpus = students_corpus(replace(prepared, recipe=self.recipe), *sides, loading.context_length(self.config))
            self._classes = shared_classes(*sides, (prepared.vocabulary, size))
            self._rows = torch.arange(prepared.vocabulary)
            self.metric_names = (*DistillLogits.metric_names, "matched")
        elif trimming := _trimming(self.recipe, prepared.tokenizer, ours):
            corpus, self._rows = _in_students_ids(prepared, trimming), torch.as_tensor(trimming.old_ids())
        check_ids(corpus, self.config, "the student")
        student.check_context(corpus, self.config)
        return corpus

    def loss_settings(self) -> list[object]:
        return [*super().loss_settings(), self._cache and self._cache.meta["identity"]["weights"]]

    def footprint(self, dtype: torch.dtype, autocast: bool) -> Footprint:
        model = super().footprint(dtype, autocast)
        if self.recipe.teacher.storage == "sampled":
            model.logit_buffers = SAMPLED_BUFFERS
        else:
            rows = len(self._rows) if self._classes else model.head_rows
            model.frozen_bytes += rows * self.inputs.targets["width"] * dtype.itemsize  # the teacher's head
            model.logit_buffers = LOGIT_BUFFERS[self.recipe.distill.divergence] * max(rows // model.head_rows, 1)
        model.logit_buffers += POOLING_BUFFERS if self._classes else 0
        return model

    @cached_property
    def _teacher(self) -> Callable[[Tensor], Distributions]:
        """Turns rows of targets into distributions. What that takes is on the device from the first step on."""
        assert self._cache
        classes = self._classes[0].to(self.device) if self._classes else None
        if self.recipe.teacher.storage != "sampled":
            dtype = DTYPES[self.recipe.train.precision]
            head = self._cache.head().apply(lambda x: x[self._rows].to(self.device, dtype))
            return lambda hidden: Exact(head.logits(hidden), classes)

        if classes:
            columns = classes.of_tokens()
        else:
            columns = torch.full((self._teachers_size,), -1)
            columns[self._rows] = torch.arange(len(self._rows))
        columns = columns.to(self.device)

        def sampled(rows: Tensor) -> Distributions:
            log_p, log_chance, ids = sampling.unpack(rows)
            groups = classes.groups if classes else range(0)
            return Sampled(log_p, log_chance, columns[ids], self.recipe.distill.temperature, groups)

        return sampled

    @cached_property
    def _students_classes(self) -> Classes | None:
        return self._classes[1].to(self.device) if self._classes else None

    def chunk_loss(self, batch: TokenBatch) -> TokenLoss:
        y = batch.y
        assert y is not None
        options, classes = self.recipe.distill, self._students_classes
        return Distillation(
            batch.targets,
            teacher=lambda rows: self._teacher(y[rows]),
            divergence=options.divergence,
            temperature=options.temperature,
            mix=options.ce_weight,
            tokens=len(classes.order if classes else self._rows),
            classes=classes,
            matched=batch.matched,
        )

    def validate(self, measure: Measure, ranks: Ranks, thorough: bool = False) -> Metrics:
        val = super().validate(measure, ranks, thorough)
        if val.get("matched"):  # these two are means over the matched tokens
            val |= {name: val[name] / val["matched"] for name in ("kl", "top1")}
        return val


def _is_of_another_family(recipe: Recipe, theirs: PreTrainedTokenizerFast, ours: PreTrainedTokenizerFast) -> bool:
    difference = ours and theirs and student.vocabulary_difference(theirs, ours)
    if difference and recipe.model.vocab_map:
        raise UserError(
            f"model.vocab_map is for a student of the teacher's family, and this one has another vocabulary "
            f"({difference}); use the student as it was before trim-vocab"
        )
    return bool(difference and not VocabMap.between(theirs, ours))


def _trimming(recipe: Recipe, theirs: PreTrainedTokenizerFast, ours: PreTrainedTokenizerFast) -> VocabMap | None:
    """The map from the teacher's ids to those of a trimmed student of its family. None where they have the same ids."""
    if ours and theirs and student.vocabulary_difference(theirs, ours):
        return VocabMap.between(theirs, ours)
    return VocabMap(recipe.model.vocab_map, ours or theirs) if recipe.model.vocab_map else None


def _exported_tokenizer(
    recipe: Recipe, theirs: PreTrainedTokenizerFast, ours: PreTrainedTokenizerFast
) -> PreTrainedTokenizerFast | None:
    """The student's own, but with the chat template that it has been trained on."""
    if not (ours and theirs):
        return ours or theirs
    if not _trimming(recipe, theirs, ours) and theirs.get_vocab() != ours.get_vocab():
        return theirs  # they differ in added tokens, and the student has learned the teacher's
    ours.chat_template = theirs.chat_template
    return ours


def _in_students_ids(prepared: Prepared, trimming: VocabMap) -> Corpus:
    new_ids = trimming.new_ids(prepared.corpus.largest_id)
    if found := prepared.first_use(new_ids < 0):
        source, old = found
        token = prepared.tokenizer.convert_ids_to_tokens(old) if prepared.tokenizer else old
        raise UserError(
            f"{source}: the trimmed student lacks the token {token!r}; run trim-vocab on this data, without --size"
        )
    corpus = prepared.corpus
    if prepared.cache:
        corpus = prepared.cache.corpus(lambda _, example: replace(example, ids=new_ids[example.ids]))
    return replace(corpus, largest_id=int(new_ids.max()))


TASK = DistillLogits
