"""Stored answers. A folder has those of one list of prompts, and takes from earlier folders the ones that they have."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path

from typing_extensions import TypedDict

from stillhouse import console
from stillhouse.corpus.prompts import batched
from stillhouse.files import disks, storage
from stillhouse.files.stored_json import Size
from stillhouse.targets.answers.answerer import Answer, Answerer, Question
from stillhouse.targets.meta import read_checked, write_checked
from stillhouse.targets.turns import in_turns

VERSION = 2  # version 1 kept no ids
MOST_SHARDS = 1000  # that one job adds
Answers = dict[str, Answer]  # by their questions' keys


class AnswerShard(TypedDict):
    version: Size
    answers: dict[str, tuple[str, bool, Size] | tuple[str, bool, Size, list[Size] | None]]
    checksum: str


def take_over(folder: Path, keys: list[str], earlier: dict[Path, Callable[[Answer], bool]]) -> None:
    """Gives the folder those of its answers that earlier ones have. Each of those comes with a test of its answers.

    A shard is linked if all of it is wanted. Otherwise the wanted answers are copied, and no others.
    """
    with disks.lock(folder / "earlier"):
        missing = set(keys) - _read_all(folder).keys()
        wanted, parts = set(keys), []
        for file in (file for other in earlier for file in sorted(other.glob("*.json")) if missing):
            stored = _read(file)
            useful = {key: answer for key, answer in stored.items() if key in wanted and earlier[file.parent](answer)}
            if len(useful) < len(stored):
                parts.append({key: answer for key, answer in useful.items() if key in missing})
            elif missing & useful.keys():
                with storage.atomic(_free_place(folder, _name(list(useful)))) as draft:
                    disks.share(file, draft)
                missing -= useful.keys()
        for part in parts:
            if answers := {key: answer for key, answer in part.items() if key in missing}:
                _write(folder, _name(list(answers)), answers)
                missing -= answers.keys()


def answer_all(
    folder: Path, keys: list[str], question: Callable[[str], Question], load: Callable[[], Answerer], batch_size: int
) -> Answers:
    """Each key's answer. Neighbours in `keys` share a batch. The model is loaded only if an answer is missing."""
    load, stored = cache(load), _read_all(folder)
    found = {key: stored[key] for key in keys if key in stored}
    missing = [key for key in keys if key not in found]
    console.say(f"Answering: {console.counted(len(found), 'answer')} reused, {len(missing):,} new")

    # The size does not depend on what is missing, so a job that was killed or starts late cuts the same shards.
    size = batch_size * max(math.ceil(len(keys) / batch_size / MOST_SHARDS), 1)
    shards = {_name(shard): shard for shard in batched(missing, size)}

    def note(unfinished: int, tokens: int) -> None:
        show(None, f"at token {tokens:,} of {console.counted(unfinished, 'answer')}")

    def make(name: str) -> Callable[[], Answers]:
        if (answers := _read(folder / name)).keys() >= set(shards[name]):
            return lambda: answers
        answers = {}
        for batch in batched(shards[name], batch_size):
            answers.update(zip(batch, load().answer(list(map(question, batch)), note), strict=True))
        _write(folder, name, answers)  # it is small, so nothing is left for later
        return lambda: answers

    with console.progress("answer shards", len(shards)) as show:
        for answers in in_turns(folder, list(shards), make, show).values():
            found |= answers
    return found


def _name(keys: list[str]) -> str:
    return f"{storage.fingerprint([VERSION, keys])}.json"


def _free_place(folder: Path, name: str) -> Path:
    if (folder / name).exists():
        storage.set_aside(folder / name, folder / "damaged" / name)
    return folder / name


def _write(folder: Path, name: str, answers: Answers) -> None:
    write_checked(_free_place(folder, name), {"version": VERSION, "answers": answers})


def _read(file: Path) -> Answers:
    """Nothing, if the shard is missing or damaged."""
    content = read_checked(file, AnswerShard, VERSION)
    return {key: Answer(*answer) for key, answer in content["answers"].items()} if content else {}


def _read_all(folder: Path) -> Answers:
    return {key: answer for file in sorted(folder.glob("*.json")) for key, answer in _read(file).items()}
