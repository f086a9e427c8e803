"""`val.accuracy`: the share of the validation prompts that the student answers rightly, greedily."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from stillhouse import console
from stillhouse.corpus.chat.chat_tokens import ChatEncoder
from stillhouse.corpus.chat.generation import TextGenerator
from stillhouse.corpus.chat.messages import read_turn
from stillhouse.corpus.chat.questions import room_after
from stillhouse.corpus.prompts import batched
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.recipe.schema import Recipe
from stillhouse.stages.answers import Exam
from stillhouse.stages.questions import Prompt
from stillhouse.targets.answers.answerer import Answerer, NotFinite, Question
from stillhouse.targets.answers.chats import ChatMaker, Reply
from stillhouse.tasks.main_metric import MainMetric

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Z = 1.96  # standard deviations that hold 95%
AT_ONCE = 32
COLUMNS = ["place", "question", "answer", "is_right"]


@dataclass(frozen=True)
class Accuracy(MainMetric):
    key: str = "accuracy"
    name: str = "accuracy"
    higher_is_better: bool = True
    beside: tuple[str, ...] = ("accuracy_low", "accuracy_high", "teacher_accuracy")

    def change(self, start: Mapping[str, Any], now: Mapping[str, Any]) -> str:
        low, high, teachers = (now.get(key) for key in self.beside)
        of_the_teacher = "" if teachers is None else f"; the teacher's is {teachers:.3g}"
        return f"{super().change(start, now)} (95% interval {low:.2f} to {high:.2f}{of_the_teacher})"


def interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's, which also holds for few prompts and near 0 or 1."""
    middle, half = right + Z**2 / 2, Z * math.sqrt(right * (count - right) / count + Z**2 / 4)
    return max((middle - half) / (count + Z**2), 0.0), min((middle + half) / (count + Z**2), 1.0)


def examine(model: PreTrainedModel, words: TextGenerator, recipe: Recipe, exam: Exam, ranks: Ranks) -> dict[str, Any]:
    """`answers` is a table, whose first row has the names of its columns."""
    settings = model.generation_config  # an `Answerer` replaces them
    try:
        own = _answer(model, words, recipe, exam.prompts, ranks)
    finally:
        model.generation_config = settings
    rows = _judged(exam, {number: reply for part in ranks.gather(own) for number, reply in part.items()})
    right = sum(bool(row[-1]) for row in rows)
    low, high = interval(right, len(rows))
    teachers = {} if exam.teachers_accuracy is None else {"teacher_accuracy": exam.teachers_accuracy}
    found = {"accuracy": right / len(rows), "accuracy_low": low, "accuracy_high": high} | teachers
    return ranks.gather(found | {"answers": [COLUMNS, *rows]})[0]  # a user's check may not give each rank the same


def _judged(exam: Exam, replies: dict[int, Reply]) -> list[list[Any]]:
    """A student may write anything. So an answer that makes the check raise is wrong, and does not end the run."""
    rows, errors = [], []
    for number, prompt in enumerate(exam.prompts):
        text, is_cut = (reply.text, reply.is_cut) if (reply := replies.get(number)) else ("", False)
        try:
            is_right = exam.check.passes(text, prompt.record, prompt.place, is_cut)
        except UserError as error:
            is_right = False
            errors.append(error)
        rows.append([prompt.place, prompt.question, text, is_right])
    if errors:
        console.warn(f"the check failed on {len(errors):,} of the student's answers, which count as wrong: {errors[0]}")
    return rows


def _answer(
    model: PreTrainedModel, words: TextGenerator, recipe: Recipe, prompts: list[Prompt], ranks: Ranks
) -> dict[int, Reply]:
    """This rank's share, by the prompts' numbers. The batches are the same on any number of ranks."""
    assert recipe.answers
    greedy = recipe.answers.model_copy(update={"temperature": 0})
    answerer, chats = Answerer(model, ranks.device, words, greedy), ChatMaker(words.tokenizer, words.tokenizer)
    encoder, ids, questions = ChatEncoder(words.tokenizer, recipe.data), {}, {}
    for number, chat in enumerate(prompt.asked for prompt in prompts):
        messages = [read_turn(turn, "a turn").message for turn in chat["messages"]]
        ids[number] = encoder.question(messages, chat.get("tools")) or []
        own_ids = words.as_the_models(ids[number])
        room = min(greedy.max_tokens, room_after(len(own_ids), recipe.data.max_len))
        if own_ids and room > 0:
            questions[number] = Question(torch.tensor(own_ids), room, [0])

    longest_first = sorted(questions, key=lambda number: -len(questions[number].ids))
    batches = list(batched(longest_first, AT_ONCE))[ranks.rank :: ranks.size]
    replies: dict[int, Reply] = {}
    with console.progress("the student's answers", sum(map(len, batches))) as show:
        for batch in batches:
            with suppress(NotFinite):  # a model that has diverged answers nothing
                for number, answer in zip(batch, answerer.answer([questions[n] for n in batch]), strict=True):
                    replies[number] = chats.reply(prompts[number].chat, ids[number], answer._replace(ids=None))
            show(len(replies))
    return replies
