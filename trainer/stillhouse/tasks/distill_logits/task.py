"""The teacher's whole next-token distribution, from its cached hidden states and its head."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stillhouse.corpus.examples import Corpus, Example, in_one_row
from stillhouse.engine.precision import DTYPES
from stillhouse.errors import UserError
from stillhouse.models.footprint import Footprint
from stillhouse.models.kernels import losses
from stillhouse.models.kernels.head import Head, TokenLoss
from stillhouse.models.vocab.vocab_map import VocabMap
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.prepared import Prepared
from stillhouse.stages.tokens import check_ids
from stillhouse.tasks import student
from stillhouse.tasks.causal_lm import CausalLm
from stillhouse.tasks.distill_logits.recipe import DistillLogitsRecipe
from stillhouse.tasks.inputs import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

LOGIT_BUFFERS = {"forward_kl": 5, "reverse_kl": 6, "jsd": 9}


class DistillLogits(CausalLm):
    Recipe = DistillLogitsRecipe
    metric_names = ("loss", "kl", "top1", "cross_entropy")
    higher_is_better = ("top1",)

    recipe: DistillLogitsRecipe
    _teachers_head: Head | None = None  # on the device, from the first step on

    @classmethod
    def gather_inputs(cls, prepared: Prepared) -> Inputs:
        tokenizer = _exported_tokenizer(prepared.recipe, prepared.tokenizer)
        return replace(super().gather_inputs(prepared), tokenizer=tokenizer, targets=prepared.known_of_targets())

    def read(self, prepared: Prepared) -> Corpus:
        self._cache, corpus = prepared.cache, prepared.corpus
        trimming = _trimming(self.recipe, prepared.tokenizer, student.own_tokenizer(self.recipe))
        # The rows of the teacher's head, for the student's tokens.
        self._rows = trimming.old_ids() if trimming else slice(self.config.get_text_config().vocab_size)
        if trimming:
            corpus = _in_students_ids(prepared, trimming)
        check_ids(corpus, self.config, "the student")
        student.check_context(corpus, self.config)
        return corpus

    def loss_settings(self) -> list[object]:
        return [*super().loss_settings(), self._cache and self._cache.meta["identity"]["weights"]]

    def footprint(self, dtype: torch.dtype, autocast: bool) -> Footprint:
        model = super().footprint(dtype, autocast)
        model.frozen_bytes += model.head_rows * self.inputs.targets["width"] * dtype.itemsize  # the teacher's head
        model.logit_buffers = LOGIT_BUFFERS[self.recipe.distill.divergence]
        return model

    def chunk_loss(self, examples: list[Example], targets: Tensor) -> TokenLoss:
        if not self._teachers_head:
            assert self._cache
            dtype = DTYPES[self.recipe.train.precision]
            self._teachers_head = self._cache.head().apply(lambda x: x[self._rows].to(self.device, dtype))
        hidden, options = in_one_row((example.y for example in examples), self.device), self.recipe.distill
        return losses.distillation(
            targets, hidden, self._teachers_head, options.divergence, options.temperature, options.ce_weight
        )


def _trimming(recipe: Recipe, theirs: PreTrainedTokenizerFast, ours: PreTrainedTokenizerFast) -> VocabMap | None:
    """The map from the teacher's ids to a trimmed student's. None where they have the same ids."""
    difference = ours and theirs and student.vocabulary_difference(theirs, ours)
    if not difference:
        return VocabMap(recipe.model.vocab_map, ours or theirs) if recipe.model.vocab_map else None
    if recipe.model.vocab_map or not (trimming := VocabMap.between(theirs, ours)):
        raise student.refuse_vocabulary(recipe, difference)
    return trimming


def _exported_tokenizer(recipe: Recipe, theirs: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast | None:
    """The student's own, but with the chat template that it has been trained on."""
    ours = student.own_tokenizer(recipe)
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
