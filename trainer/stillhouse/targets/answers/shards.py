"""Stored answers. They are kept by their questions, so a longer list of prompts needs only the new ones."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path

from stillhouse import console, storage
from stillhouse.corpus.prompts import batched
from stillhouse.targets.answers.answerer import Answer, Answerer, Question
from stillhouse.targets.meta import read_checked, write_checked
from stillhouse.targets.turns import in_turns

VERSION = 2  # version 1 kept no ids
MOST_SHARDS = 1000  # that one job adds


def answer_all(
    folder: Path,
    keys: list[str],
    question: Callable[[str], Question],
    is_whole: Callable[[Answer], bool],
    load: Callable[[], Answerer],
    batch_size: int,
) -> dict[str, Answer]:
    """Each key's answer. Neighbours in `keys` share a batch. The model is loaded only if a whole answer is missing."""
    load, wanted = cache(load), set(keys)
    found: dict[str, Answer] = {}
    for file in sorted(folder.glob("*.json")):
        found |= {key: answer for key, answer in _read(file).items() if key in wanted and is_whole(answer)}
    missing = [key for key in keys if key not in found]
    console.say(f"Answering: {console.counted(len(found), 'answer')} reused, {len(missing):,} new")

    # The size does not depend on what is missing, so a job that was killed or starts late cuts the same shards.
    size = batch_size * max(math.ceil(len(keys) / batch_size / MOST_SHARDS), 1)
    shards = {f"{storage.fingerprint([VERSION, shard])}.json": shard for shard in batched(missing, size)}

    def note(unfinished: int, tokens: int) -> None:
        show(None, f"at token {tokens:,} of {console.counted(unfinished, 'answer')}")

    def make(name: str) -> dict[str, Answer]:
        if stored := _read(folder / name):
            return stored
        if (folder / name).exists():
            storage.set_aside(folder / name, folder / "damaged" / name)
        answers: dict[str, Answer] = {}
        for batch in batched(shards[name], batch_size):
            answers.update(zip(batch, load().answer(list(map(question, batch)), note), strict=True))
        write_checked(folder / name, {"version": VERSION, "answers": answers})
        return answers

    with console.progress("answer shards", len(shards)) as show:
        for answers in in_turns(folder, list(shards), make, show).values():
            found |= answers
    return found


def _read(file: Path) -> dict[str, Answer]:
    """Nothing, if the shard is missing or damaged."""
    content = read_checked(file)
    if not content or "checksum" not in content:
        return {}
    storage.check_version(content, VERSION, file)
    return {key: Answer(*answer) for key, answer in content["answers"].items()}
