"""A stage before the tokens: prompts to chats, in which a model has written the last answer."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from stillhouse import console
from stillhouse.corpus.chat.chat_tokens import GENERATED
from stillhouse.corpus.chat.questions import READERS_ROOM, Written, has_answer, question_entries, room_after
from stillhouse.corpus.held_out import refuse_ignored_splits
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.store import open_store
from stillhouse.engine.meters import release_memory
from stillhouse.engine.precision import native_precision
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.migrations.first_answers import OlderAnswers
from stillhouse.models import loading, locate
from stillhouse.recipe import schema
from stillhouse.recipe.roles import CHATS, cache_settings
from stillhouse.recipe.schema import Recipe
from stillhouse.recipe.source import Source
from stillhouse.stages.begun import AFRESH, Begun
from stillhouse.stages.dates import fit_date
from stillhouse.stages.first_model import check_ids, config_of, first_reader, fit_max_len, open_tokenizer
from stillhouse.targets.answers import shards
from stillhouse.targets.answers.answerer import Answer, Answerer, Question
from stillhouse.targets.answers.chats import ChatMaker
from stillhouse.targets.teacher import Teacher

ALL, VALIDATION, LEFT_OUT = "answers.jsonl", "validation.jsonl", "left_out.json"


def write_answers(recipe: Recipe, device: torch.device, begun: Begun = AFRESH) -> None:
    """Answers the prompts that have no answer yet, if the recipe asks for answers."""
    if recipe.answers and recipe.data.sources:
        AnswerJob(recipe, begun).write(device)


def answered(recipe: Recipe, begun: Begun = AFRESH) -> Recipe:
    """The recipe that reads the answered chats in place of the prompts. Those are already split and limited."""
    if not recipe.answers or not recipe.data.sources:
        return recipe
    job = AnswerJob(recipe, begun)
    if not job.is_finished():
        raise UserError("the prompts have not been answered yet; run `stillhouse generate` on this recipe first")
    weights = [source.weight for source in recipe.data.sources]
    sources = [Source(path=str(job.folder / f"train-{n}.jsonl"), weight=weight) for n, weight in enumerate(weights)]
    if not any(Path(source.path).stat().st_size for source in sources):
        raise UserError(f"there is nothing to train on: {'; '.join(job.left_out())}")
    validation = [Source(path=str(job.folder / VALIDATION))] if (job.folder / VALIDATION).stat().st_size else []
    values = {"sources": sources, "validation": validation, "val_size": 0, "limit": None, "ignore_keys": []}
    return recipe.updated({"answers": None} | {f"data.{name}": value for name, value in values.items()})


class AnswerJob:
    def __init__(self, recipe: Recipe, begun: Begun = AFRESH) -> None:
        assert recipe.answers
        self._begun = begun
        refuse_ignored_splits(recipe.data)
        self.recipe, self.settings, self.spec = fit_date(fit_max_len(recipe)), recipe.answers, recipe.answerer
        self.config = config_of(self.spec)
        self.max_len = min(self.recipe.data.max_len, loading.context_length(self.config) or recipe.data.max_len)
        self.tokenizer, self._tokenizer_fingerprint = open_tokenizer(recipe, self.spec)
        trained_on = first_reader(recipe)
        self._readers_tokenizer, readers_fingerprint = self.tokenizer, self._tokenizer_fingerprint
        if trained_on.name and trained_on != self.spec:
            self._readers_tokenizer, readers_fingerprint = open_tokenizer(recipe, trained_on)
        other = (
            (self._readers_tokenizer, self.recipe.data.max_len)
            if readers_fingerprint != self._tokenizer_fingerprint
            else None
        )

        # The prompts are split before they are answered, so that the same ones are held out whatever the answers are.
        data = self.recipe.data.model_copy(update={"max_len": self.max_len})
        reader = Reader(data, documents=False)
        entries = partial(question_entries, tokenizer=self.tokenizer, other=other)
        identity = {"reading": "questions", "sources": reader.fingerprint(), "tokenizer": self._tokenizer_fingerprint}
        identity |= cache_settings(data, CHATS) | ({"reader": f"{readers_fingerprint}-{other[1]}"} if other else {})
        self.prompts = open_store(Path(recipe.cache_dir), identity, reader, data, entries)

    @cached_property
    def _weights(self) -> tuple[Path, str | None]:
        folder = locate.fetch_model(self.spec)
        return folder, locate.weights_fingerprint(folder, self.spec.weights_file)

    @cached_property
    def _chats(self) -> ChatMaker:
        return ChatMaker(self.tokenizer, self._readers_tokenizer)

    @property
    def _weights_fingerprint(self) -> str:
        """Of the model's weights and tokenizer, and of how it is sampled."""
        settings = {name: value for name, value in self.settings.identity().items() if name not in ("by", "max_tokens")}
        return storage.fingerprint([self._weights[1], self.spec.quantize, self._tokenizer_fingerprint, settings])

    @cached_property
    def _fingerprint(self) -> str:
        """Of all that decides an answer, beside its question."""
        return storage.fingerprint(
            [self._weights_fingerprint, locate.generation_fingerprint(self._weights[0], self.spec)]
        )

    @cached_property
    def folder(self) -> Path:
        def chats_of(model: str) -> Path:
            fingerprint = storage.fingerprint([model, self.settings.max_tokens, self.prompts.meta["fingerprint"]])
            return Path(self.recipe.cache_dir) / f"chats-{fingerprint}"

        return self._older.own_chats(chats_of) or chats_of(self._fingerprint)

    @property
    def _older(self) -> OlderAnswers:
        return OlderAnswers(self._weights_fingerprint, self._begun.is_from_before_additions)

    def is_finished(self) -> bool:
        return bool(locate.local_model(self.spec)) and not storage.damage(self.folder)

    def room(self, row: int) -> int:
        """The most tokens of this prompt's answer."""
        return min(self.settings.max_tokens, room_after(int(self.prompts.index["size"][row]), self.max_len))

    def write(self, device: torch.device) -> Path:
        """Returns the file that has every answered prompt of the sources."""
        if not self.is_finished():
            check_ids(self.prompts.corpus(), self.config, f"the {self.settings.by}")
            for reason, count in self.prompts.meta["counts"].items():
                console.say(f"  {count:,} {reason}")
            answers = self._answers(device)
            release_memory()
            storage.build_once(self.folder, partial(self._write_chats, answers=answers))
            self._describe(list(answers.values()))
        for line in self.left_out():
            console.warn(line)
        return self.folder / ALL

    def left_out(self) -> list[str]:
        """A line for each reason why answers are not in the chats."""
        counts = storage.read_json(self.folder / LEFT_OUT, dict[str, int]) if (self.folder / LEFT_OUT).exists() else {}
        return [f"{count:,} {reason}" for reason, count in counts.items()]

    def _seeds(self) -> dict[int, tuple[int, int]]:
        """For each row that needs an answer: its prompt's hash, and how many copies of the prompt come before it."""
        seeds = {}
        for split in ("train", "val"):
            copies: Counter[int] = Counter()
            for row in self.prompts.rows[split].tolist():
                if not has_answer(json.loads(self.prompts.example(row).text)):
                    prompt = int(self.prompts.index["key"][row])
                    seeds[row] = prompt, copies[prompt]
                    copies[prompt] += 1
        return seeds

    def _answers(self, device: torch.device) -> dict[int, Answer]:
        """By the prompts' rows."""
        seeds = self._seeds()
        keys = {row: f"{prompt:016x}-{copy}-{self.room(row)}" for row, (prompt, copy) in seeds.items()}
        rows = {key: row for row, key in keys.items()}

        def question(key: str) -> Question:
            row = rows[key]
            return Question(self.prompts.example(row).ids, self.room(row), [self.settings.seed, *seeds[row]])

        longest_first = sorted(rows, key=lambda key: (-int(self.prompts.index["size"][rows[key]]), key))
        folder = Path(self.recipe.cache_dir) / f"answers-{self._fingerprint}-{storage.fingerprint(longest_first)}"
        shards.take_over(folder, longest_first, self._earlier_folders(folder))
        found = shards.answer_all(
            folder, longest_first, question, partial(self._load, device), self.settings.batch_size
        )
        return {row: found[key] for row, key in keys.items()}

    def _earlier_folders(self, folder: Path) -> dict[Path, Callable[[Answer], bool]]:
        """Those with this model's answers, each with the test of whether one of them can be used."""
        others = [other for other in sorted(folder.parent.glob(f"answers-{self._fingerprint}-*")) if other != folder]
        earlier: dict[Path, Callable[[Answer], bool]] = dict.fromkeys(others, lambda answer: True)
        return earlier | self._older.usable(folder.parent, self._weights[0], self.spec, self._chats)

    def _load(self, device: torch.device) -> Answerer:
        """A student is loaded as a teacher is."""
        spec = self.spec
        if not isinstance(spec, schema.Teacher):
            spec = schema.Teacher(**spec.model_dump(include=set(schema.Pretrained.model_fields)))
        precision = native_precision(device) if self.settings.precision == "auto" else self.settings.precision
        folder, fingerprint = self._weights
        loaded = Teacher(folder, spec, precision, device, fingerprint, [schema.HEAD_INPUT])
        return Answerer(loaded, self.tokenizer, self.settings)

    def _write_chats(self, folder: Path, answers: dict[int, Answer]) -> None:
        index, held = self.prompts.index, set(self.prompts.rows["val"].tolist())
        names = [ALL, VALIDATION, *(f"train-{n}.jsonl" for n in range(len(self.recipe.data.sources)))]
        with ExitStack() as stack:
            whole, validation, *train = (
                stack.enter_context((folder / n).open("w", encoding="utf-8", newline="")) for n in names
            )
            for row in np.union1d(self.prompts.rows["train"], self.prompts.rows["val"]).tolist():
                if not (chat := self._chat(row, answers.get(row))):
                    continue
                (validation if row in held else train[index["source"][row]]).write(_line(chat))
                if row not in held or not self.recipe.data.validation:
                    whole.write(_line({name: part for name, part in chat.items() if name != GENERATED}))
        storage.write_json(folder / LEFT_OUT, self._chats.left_out)

    def _chat(self, row: int, answer: Answer | None) -> Written | None:
        prompt = self.prompts.example(row)
        chat = json.loads(prompt.text)
        room = chat.pop(READERS_ROOM, None)
        return self._chats.answered(chat, prompt.ids.tolist(), answer, room) if answer else chat

    def _describe(self, answers: list[Answer]) -> None:
        if not answers:
            return
        tokens, cut = sum(answer.tokens for answer in answers), sum(answer.is_cut for answer in answers)
        console.say(
            f"The {self.settings.by}'s {len(answers):,} answers have {tokens:,} tokens; {cut:,} were cut at the limit"
        )
        if cut > len(answers) / 2:
            console.warn(
                "most answers were cut, so the student seldom learns to stop; raise answers.max_tokens or data.max_len"
            )


def _line(chat: Written) -> str:
    return json.dumps(chat, ensure_ascii=False) + "\n"
