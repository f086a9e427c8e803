"""Answers in a folder whose name does not cover the model's stop tokens, adapter or code."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stillhouse.files import storage
from stillhouse.models import fingerprints
from stillhouse.recipe.model import Pretrained
from stillhouse.targets.answers.answerer import Answer
from stillhouse.targets.answers.chats import ChatMaker


@dataclass(frozen=True)
class OlderAnswers:
    fingerprint: str  # of the model's weights and tokenizer, and of how it is sampled
    are_the_runs: bool  # whether the run began with them

    def own_chats(self, chats_of: Callable[[str], Path]) -> Path | None:
        """The folder of chats that the run goes on with."""
        folder = chats_of(self.fingerprint)
        return folder if self.are_the_runs and not storage.damage(folder) else None

    def usable(
        self, cache_dir: Path, model: Path, spec: Pretrained, chats: ChatMaker
    ) -> dict[Path, Callable[[Answer], bool]]:
        """Their folder, unless the model may have changed since, with the test of whether an answer can be used."""
        if fingerprints.of_additions(model, spec) and not self.are_the_runs:
            return {}
        return {cache_dir / f"answers-{self.fingerprint}": partial(_is_whole, chats, set(fingerprints.stop_ids(model)))}


def _is_whole(chats: ChatMaker, stop_ids: set[int], answer: Answer) -> bool:
    """Whether it would end where it does under these stop tokens, and has lost nothing.

    One of version 1 has no ids. It lost its special tokens and outer spaces, if it had any.
    """
    if answer.ids is not None:
        return stop_ids.isdisjoint(answer.ids if answer.is_cut else answer.ids[:-1])
    template, ids = chats.responses.template, chats.answerers(answer.text, add_special_tokens=False).input_ids
    if template.keeps_reasoning or chats.responses.is_opened(template.prompt_end) or stop_ids.intersection(ids):
        return False
    return answer.is_cut or len(ids) + 1 >= answer.tokens  # a cut one may also have lost part of a character
