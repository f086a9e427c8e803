"""Answers by a model that is loaded in this process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import torch

from stillhouse.corpus.chat.generation import TextGenerator
from stillhouse.engine.meters import release_memory
from stillhouse.engine.precision import native_precision
from stillhouse.files import storage
from stillhouse.migrations.first_answers import OlderAnswers
from stillhouse.models import fingerprints, locate
from stillhouse.recipe import schema
from stillhouse.stages.begun import Begun
from stillhouse.stages.first_model import check_ids, config_of
from stillhouse.stages.questions import Prompts
from stillhouse.targets.answers import shards
from stillhouse.targets.answers.answerer import Answer, Answerer, Question
from stillhouse.targets.answers.chats import ChatMaker, Reply
from stillhouse.targets.teacher import Teacher


class LocalAnswers:
    def __init__(self, prompts: Prompts, begun: Begun) -> None:
        self.prompts, self.settings, self.spec = prompts, prompts.settings, prompts.recipe.answerer
        self._begun = begun

    def is_at_hand(self) -> bool:
        """Whether `fingerprint` is known without a download."""
        return bool(locate.local_model(self.spec))

    @cached_property
    def _weights(self) -> tuple[Path, str | None]:
        folder = locate.fetch_model(self.spec)
        return folder, fingerprints.of_weights(folder, self.spec.weights_file)

    @property
    def older(self) -> OlderAnswers:
        model = [self._weights[1], self.spec.quantize, self.prompts.tokenizer_fingerprint, self.settings.sampling()]
        return OlderAnswers(storage.fingerprint(model), self._begun.is_from_before_additions)

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides an answer, beside its question."""
        return storage.fingerprint([self.older.fingerprint, fingerprints.of_generation(self._weights[0], self.spec)])

    def replies(self, device: torch.device) -> dict[int, list[Reply]]:
        """Each try at each prompt that needs an answer, by its row."""
        prompts, store = self.prompts, self.prompts.store
        check_ids(store.corpus(), config_of(self.spec), f"the {self.settings.by}")
        chats, tries = ChatMaker(prompts.tokenizer, prompts.readers_tokenizer), self._tries()

        def question(key: str) -> Question:
            row, seed = tries[key]
            return Question(store.example(row).ids, prompts.room(row), [self.settings.seed, *seed])

        longest_first = sorted(tries, key=lambda key: (-prompts.size(tries[key][0]), key))
        folder = Path(prompts.recipe.cache_dir) / f"answers-{self.fingerprint}-{storage.fingerprint(longest_first)}"
        shards.take_over(folder, longest_first, self._earlier_folders(folder, chats))
        load = partial(self._load, device)
        answers = shards.answer_all(folder, longest_first, question, load, self.settings.batch_size)
        release_memory()

        replies: dict[int, list[Reply]] = {}
        for key, (row, _) in tries.items():
            reply = chats.reply(prompts[row].chat, store.example(row).ids.tolist(), answers[key])
            replies.setdefault(row, []).append(reply)
        return replies

    def _tries(self) -> dict[str, tuple[int, list[int]]]:
        """By the key that its answer is stored under, each try's row and seed.

        Both come from the prompt's hash, how many copies of the prompt come before it, and the number of a later try.
        """
        store, tries = self.prompts.store, {}
        for split in ("train", "val"):
            copies: Counter[int] = Counter()
            for row in (row for row in store.rows[split].tolist() if not self.prompts[row].has_answer):
                prompt = int(store.index["key"][row])
                key, seed = f"{prompt:016x}-{copies[prompt]}-{self.prompts.room(row)}", [prompt, copies[prompt]]
                tries[key] = row, seed
                tries |= {f"{key}-{later}": (row, [*seed, later]) for later in range(1, self.settings.n)}
                copies[prompt] += 1
        return tries

    def _earlier_folders(self, folder: Path, chats: ChatMaker) -> dict[Path, Callable[[Answer], bool]]:
        """Those with this model's answers, each with the test of whether one of them can be used."""
        others = [other for other in sorted(folder.parent.glob(f"answers-{self.fingerprint}-*")) if other != folder]
        earlier: dict[Path, Callable[[Answer], bool]] = dict.fromkeys(others, lambda answer: True)
        return earlier | self.older.usable(folder.parent, self._weights[0], self.spec, chats)

    def _load(self, device: torch.device) -> Answerer:
        """A student is loaded as a teacher is."""
        spec = self.spec
        if not isinstance(spec, schema.Teacher):
            spec = schema.Teacher(**spec.model_dump(include=set(schema.Pretrained.model_fields)))
        precision = native_precision(device) if self.settings.precision == "auto" else self.settings.precision
        folder, fingerprint = self._weights
        loaded = Teacher(folder, spec, precision, device, fingerprint, [schema.HEAD_INPUT])
        loaded.room.leave_for_answering()
        words = TextGenerator(self.prompts.tokenizer, None, chats=True)
        return Answerer(loaded.model, device, words, self.settings, can_widen=precision == "fp16")
