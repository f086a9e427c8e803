"""A stage before the tokens: prompts to chats, in which a model has written the last answer."""

from __future__ import annotations

import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from stillhouse import console
from stillhouse.corpus.chat.chat_tokens import GENERATED
from stillhouse.corpus.chat.checks import Check, load_check
from stillhouse.corpus.chat.questions import Written
from stillhouse.corpus.readers.files import is_available
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models import locate
from stillhouse.recipe.schema import Recipe
from stillhouse.recipe.source import Source
from stillhouse.stages.begun import AFRESH, Begun
from stillhouse.stages.local_answers import LocalAnswers
from stillhouse.stages.questions import Prompt, Prompts
from stillhouse.stages.served_answers import ServedAnswers
from stillhouse.stages.sifting import Score, Sieve
from stillhouse.targets.answers.chats import Reply

ALL, VALIDATION, LEFT_OUT, SCORES = "answers.jsonl", "validation.jsonl", "left_out.json", "scores.json"


@dataclass(frozen=True)
class Exam:
    """The validation prompts, on which the student's own answers are checked."""

    prompts: list[Prompt]
    check: Check
    teachers_accuracy: float | None

    @property
    def fingerprint(self) -> str:
        return storage.fingerprint([self.check.fingerprint, [prompt.record for prompt in self.prompts]])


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


def find_exam(recipe: Recipe, begun: Begun = AFRESH) -> Exam | None:
    if not (recipe.answers and recipe.answers.check):
        return None
    has_sources = recipe.data.sources and all(map(is_available, (*recipe.data.sources, *recipe.data.validation)))
    if not (has_sources and (recipe.teacher.is_served or locate.local_model(recipe.answerer))):
        console.warn("the teacher's cache has no prompts to ask, so val.accuracy needs the sources and the teacher")
        return None
    return AnswerJob(recipe, begun).exam()


class AnswerJob:
    def __init__(self, recipe: Recipe, begun: Begun = AFRESH) -> None:
        assert recipe.answers
        self.check = load_check(recipe.answers)
        self.prompts = Prompts(recipe, begun)
        self.recipe, self.settings = self.prompts.recipe, recipe.answers
        self.answerer = ServedAnswers(self.prompts) if recipe.teacher.is_served else LocalAnswers(self.prompts, begun)

    @cached_property
    def folder(self) -> Path:
        def chats_of(model: str) -> Path:
            inputs = [model, self.settings.max_tokens, self.prompts.store.meta["fingerprint"]]
            inputs += [self.settings.n, self.check and self.check.fingerprint] if self._chooses else []
            return Path(self.recipe.cache_dir) / f"chats-{storage.fingerprint(inputs)}"

        older = self.answerer.older.own_chats(chats_of) if isinstance(self.answerer, LocalAnswers) else None
        return older or chats_of(self.answerer.fingerprint)

    @property
    def _chooses(self) -> bool:
        return bool(self.check) or self.settings.n > 1

    def is_finished(self) -> bool:
        return self.answerer.is_at_hand() and not storage.damage(self.folder)

    def write(self, device: torch.device) -> Path:
        """Returns the file that has every answered prompt of the sources."""
        if not self.is_finished():
            self._require_references()
            for reason, count in self.prompts.store.meta["counts"].items():
                console.say(f"  {count:,} {reason.replace('is not read', 'is kept beside the answers, and not asked')}")
            replies = self.answerer.replies(device)
            self._describe([reply for tries in replies.values() for reply in tries])
            storage.build_once(self.folder, partial(self._write_chats, replies=replies))
        for line in self.left_out():
            console.warn(line)
        if self.check and (score := self._score("all"))["tries"]:
            console.say(
                f"The {self.settings.by}'s accuracy is {score['right'] / score['tries']:.1%}: {score['right']:,} of "
                f"{score['tries']:,} answers pass {self.check.name}, "
                f"and {score['prompts_with_none']:,} of {score['prompts']:,} prompts got none that does"
            )
        return self.folder / ALL

    def left_out(self) -> list[str]:
        """A line for each reason why answers are not in the chats."""
        counts = storage.read_json(self.folder / LEFT_OUT, dict[str, int]) if (self.folder / LEFT_OUT).exists() else {}
        return [f"{count:,} {reason}" for reason, count in counts.items()]

    def exam(self) -> Exam | None:
        prompts = [self.prompts[row] for row in self.prompts.scored_rows]
        if not (self.check and prompts):
            return None
        score = self._score("validation") if self.settings.by == "teacher" and self.is_finished() else None
        has_all = score and score["prompts"] == len(prompts)
        return Exam(prompts, self.check, score["right"] / score["tries"] if score and has_all else None)

    def _score(self, part: str) -> Score:
        return storage.read_json(self.folder / SCORES, dict[str, Score])[part]

    def _require_references(self) -> None:
        """A built-in check refuses a record that it cannot judge, so that is found out before the model is asked."""
        if self.check and not self.settings.runs_code:
            for prompt in map(self.prompts.__getitem__, self.prompts.rows):
                self.check.passes("", prompt.record, prompt.place)

    def _write_chats(self, folder: Path, replies: dict[int, list[Reply]]) -> None:
        store, sieve, scored = self.prompts.store, Sieve(self.check), set(self.prompts.scored_rows)
        held = set(store.rows["val"].tolist())
        names = [ALL, VALIDATION, *(f"train-{n}.jsonl" for n in range(len(self.recipe.data.sources)))]
        with ExitStack() as stack:
            whole, validation, *train = (
                stack.enter_context((folder / n).open("w", encoding="utf-8", newline="")) for n in names
            )
            for row in self.prompts.rows:
                prompt = self.prompts[row]
                for chat in self._chats(prompt, replies.get(row), sieve, row in scored):
                    (validation if row in held else train[store.index["source"][row]]).write(_line(chat))
                    if row not in held or not self.recipe.data.validation:
                        whole.write(_line(_for_the_user(chat, prompt)))
            if self.check and not any(file.tell() for file in train):
                raise sieve.nothing_passed()
        if sieve.repeats:
            console.say(f"  {sieve.repeats:,} answers were dropped, as they equal another to the same prompt")
        storage.write_json(folder / LEFT_OUT, sieve.left_out)
        storage.write_json(folder / SCORES, sieve.scores)

    def _chats(self, prompt: Prompt, replies: list[Reply] | None, sieve: Sieve, is_scored: bool) -> list[Written]:
        """A prompt that has no replies came with its own answer."""
        if not replies:
            return [prompt.chat]
        fitting = [reply.within(prompt.readers_room, self.prompts.readers_tokenizer) for reply in replies]
        return [reply.after(prompt.chat) for reply in sieve.kept(prompt, fitting, is_scored)]

    def _describe(self, replies: list[Reply]) -> None:
        if not replies:
            return
        tokens, cut = sum(reply.tokens for reply in replies), sum(reply.is_cut for reply in replies)
        console.say(
            f"The {self.settings.by}'s {len(replies):,} answers have {tokens:,} tokens; {cut:,} were cut at the limit"
        )
        if cut > len(replies) / 2:
            console.warn(
                "most answers were cut, so the student seldom learns to stop; raise answers.max_tokens or data.max_len"
            )


def _for_the_user(chat: Written, prompt: Prompt) -> Written:
    shown = {name: part for name, part in chat.items() if name != GENERATED}
    return shown | {name: value for name, value in prompt.other_columns.items() if name not in chat}


def _line(chat: Written) -> str:
    return json.dumps(chat, ensure_ascii=False) + "\n"
