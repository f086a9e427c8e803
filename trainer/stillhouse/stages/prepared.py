"""What the stages hand to a task."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from stillhouse.corpus.examples import Corpus, Sample, first_use, iterate
from stillhouse.files.stored_json import LARGEST_SIZE
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.answers import Exam
from stillhouse.stages.begun import AFRESH, Begun
from stillhouse.stages.targets import as_cached
from stillhouse.stages.tokenised import Tokens
from stillhouse.targets.cache import TargetCache
from stillhouse.targets.outputs import findings_of
from stillhouse.targets.pipeline.observer import Findings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclass(frozen=True)
class Prepared:
    """A task that distils also gets one without a cache, for the checks that come before the teacher runs."""

    recipe: Recipe  # with the keys that the stages have decided
    corpus: Corpus
    tokenizer: PreTrainedTokenizerFast | None  # the one that made the ids, which is the teacher's if there is one
    vocabulary: int  # the size that a model needs for those ids
    tokenizer_fingerprint: str | None = None
    teacher_width: int = 0
    cache: TargetCache | None = None
    pipeline: Findings | None = None
    begun: Begun = AFRESH
    exam: Exam | None = None

    @classmethod
    def from_tokens(cls, tokens: Tokens, begun: Begun = AFRESH) -> Prepared:
        recipe, corpus, tokenizer = tokens.recipe, tokens.corpus, tokens.tokenizer
        if teacher := tokens.teacher:
            return cls(
                recipe, corpus, tokenizer, teacher.vocabulary, None, teacher.width, None, teacher.findings, begun
            )
        vocabulary = len(tokenizer) if tokenizer else corpus.largest_id + 1
        return cls(recipe, corpus, tokenizer, vocabulary, tokens.tokenizer_fingerprint, begun=begun)

    @classmethod
    def from_cache(cls, recipe: Recipe, cache: TargetCache, begun: Begun = AFRESH) -> Prepared:
        meta, folder = cache.meta, cache.tokenizer_folder
        tokenizer = load_tokenizer(folder, trust_remote_code=recipe.teacher.trust_remote_code) if folder else None
        # A `.pt` cache has at most the config, which leaves out its class's default.
        vocabulary = meta.get("vocabulary") or (meta["teacher"]["config"] or {}).get("vocab_size")
        if not (isinstance(vocabulary, int) and 0 < vocabulary <= LARGEST_SIZE):
            vocabulary = len(cache.head().weight) if "head" in meta else meta["largest_id"] + 1
        corpus, width, found = cache.corpus(), meta["width"], findings_of(meta)
        return cls(as_cached(recipe, cache), corpus, tokenizer, vocabulary, None, width, cache, found, begun)

    def known_of_targets(self) -> dict[str, Any]:
        """What is known of the teacher's targets without their statistics."""
        known: dict[str, Any] = {"width": self.teacher_width}
        if self.cache:
            known["weights"] = self.cache.meta["identity"].get("weights")
        if self.pipeline:
            sample = list(iterate(Sample(self.corpus.splits["train"], 64)))
            targets = sum(len(example.positions) or 1 for example in sample)
            known["tokens_per_target"] = sum(len(example.ids) for example in sample) / targets
            known["pipeline"] = asdict(self.pipeline)
        return known

    def without_targets(self) -> Corpus:
        """It is much quicker to read through."""
        return self.cache.corpus(with_targets=False) if self.cache else self.corpus

    def first_use(self, marked: Tensor) -> tuple[str, int] | None:
        """The source and the id of the first token for which `marked[id]` holds."""
        return self.cache.first_use(marked) if self.cache else first_use(self.corpus, marked)
