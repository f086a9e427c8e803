"""The examples of a student of another family: its own tokens for each of the teacher's examples, stored once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from typing_extensions import TypedDict

from stillhouse import console
from stillhouse.corpus.chat.supervised import ADVICE, SupervisedEntries, Tokens
from stillhouse.corpus.examples import Corpus, Example, Examples, Subset, iterate
from stillhouse.corpus.held_out import held_out
from stillhouse.corpus.keys import KEY, hashed, id_bytes
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.store import map_file
from stillhouse.errors import BadRecord, UserError
from stillhouse.files import storage
from stillhouse.recipe.roles import CHATS
from stillhouse.stages.answers import answered
from stillhouse.stages.prepared import Prepared
from stillhouse.tasks.distill_logits.alignment import Side
from stillhouse.tasks.distill_logits.translation import TOKEN, Translator

VERSION = 1
ENTRY = np.dtype([("start", "<u8"), ("size", "<u4"), ("weight", "<f8")])  # a skipped example has size 0
SPLITS = ("train", "val")
LOW_SHARE = 0.5
Found = Iterator[tuple[np.ndarray | list[int], np.ndarray]]  # the numbers of equal examples, and the student's tokens


class Meta(TypedDict):
    matched: float
    counts: dict[str, int]


def students_corpus(prepared: Prepared, teacher: Side, student: Side, context: int | None) -> Corpus:
    """An example's `y` has a row for each trained token of the student, and `matched` says which are targets."""
    folder, theirs = _stored(prepared, teacher, student, context), prepared.corpus
    index = np.load(folder / "index.npy")
    tokens = np.asarray(map_file(folder / "tokens.bin", TOKEN))
    first_val = len(theirs.splits["train"])

    def read(number: int) -> Example:
        example = theirs.splits["train"][number] if number < first_val else theirs.splits["val"][number - first_val]
        own = tokens[int(index["start"][number]) :][: index["size"][number]]
        partners = torch.from_numpy(own["partner"][1:][own["weight"][1:] != 0].astype(np.int64))
        y = None if example.y is None else example.y[partners.clamp(min=0)]
        ids, weights = torch.from_numpy(own["id"].astype(np.int64)), torch.from_numpy(own["weight"].copy())
        return replace(example, ids=ids, weights=weights, y=y, matched=(partners >= 0).float())

    kept = np.flatnonzero(index["size"])
    splits: dict[str, Examples] = {
        "train": Subset(index, kept[kept < first_val], read),
        "val": Subset(index, kept[kept >= first_val], read),
    }
    by_source = np.split(index["size"], list(accumulate(count for count, _ in theirs.sources)))[:-1]
    sources = [[int(np.count_nonzero(sizes)), int(sizes.sum())] for sizes in by_source]
    if not splits["train"]:
        raise UserError(f"no example has a trained token within the student's context of {context} tokens")
    return Corpus(splits, sources, theirs.fingerprint, int(index["size"].max()), int(tokens["id"].max()))


def _stored(prepared: Prepared, teacher: Side, student: Side, context: int | None) -> Path:
    # A cache names the token store that it was made from, so the checks before the teacher runs find the same folder.
    examples = (prepared.cache and prepared.cache.meta.get("corpus")) or prepared.corpus.fingerprint
    tokenizer = student.tokenizer
    inputs = [VERSION, examples, tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, student.ends, context]
    fingerprint = storage.fingerprint([*inputs, day] if (day := prepared.recipe.data.date) else inputs)
    folder = Path(prepared.recipe.cache_dir) / f"student-tokens-{fingerprint}"

    def write(draft: Path) -> None:
        translator = Translator(teacher, student, prepared.recipe.data, prepared.recipe.data_kind == CHATS)
        _write(draft, prepared, translator, context)

    is_new = storage.build_once(folder, write)
    if is_new or prepared.cache:
        _describe(storage.read_json(folder / "meta.json", Meta))
    return folder


def _write(folder: Path, prepared: Prepared, translator: Translator, context: int | None) -> None:
    parts = [prepared.without_targets().splits[split] for split in SPLITS]
    index, counts = np.zeros(sum(map(len, parts)), ENTRY), translator.counts
    shares: Counter[str] = Counter()
    start = 0
    if prepared.recipe.data_kind == CHATS:
        found = _from_the_sources(prepared, translator, parts)
    else:
        found = (([number], translator.text(_tokens(example))) for number, example in enumerate(iterate(*parts)))
    with (folder / "tokens.bin").open("wb") as file, console.progress("the student's tokens", len(index)) as update:
        for done, (numbers, whole) in enumerate(found, 1):
            tokens = whole[:context]
            is_trained = tokens["weight"] != 0
            if not is_trained.any():
                counts["examples skipped, with no trained token in the student's context"] += len(numbers)
                continue
            counts["examples cut to the student's context"] += len(numbers) * (len(tokens) < len(whole))
            index[numbers] = start, len(tokens), tokens["weight"].sum(dtype=np.float64)
            shares["trained"] += len(numbers) * int(is_trained.sum())
            shares["matched"] += len(numbers) * int((tokens["partner"][is_trained] >= 0).sum())
            file.write(tokens.tobytes())
            start += len(tokens)
            update(done)
    np.save(folder / "index.npy", index)
    matched = shares["matched"] / max(shares["trained"], 1)
    meta = {"version": VERSION, "matched": matched, "counts": dict(+counts)}
    storage.write_json(folder / "meta.json", meta)


def _from_the_sources(prepared: Prepared, translator: Translator, parts: list[Examples]) -> Found:
    """A cache has no messages, so the sources are read again. A record belongs to the examples that have its tokens."""
    data = answered(prepared.recipe, prepared.begun).data
    if not data.sources:
        raise UserError(
            "a student of another family renders each chat with its own template, "
            "so it needs the chats beside the cache; set data.sources"
        )
    keys = np.fromiter((_key(_tokens(example)) for example in iterate(*parts)), KEY)
    order, is_found = keys.argsort(), np.zeros(len(keys), bool)
    keys, left = keys[order], len(keys)
    for settings in [held_out(data), data] if data.validation else [data]:
        reader = Reader(settings, documents=True)
        for _, record, chat, theirs in SupervisedEntries(reader, settings, prepared.tokenizer).examples():
            key = np.array(_key(theirs), KEY)
            numbers = order[keys.searchsorted(key) : keys.searchsorted(key, "right")]
            if not len(numbers) or is_found[numbers[0]]:
                continue
            is_found[numbers], left = True, left - len(numbers)
            try:
                yield numbers, translator.chat(chat, theirs) if chat else translator.text(theirs)
            except BadRecord as error:
                reader.reject(record, BadRecord(f"with the student's template, {error}"))
                translator.counts["examples skipped, which the student's template refuses"] += len(numbers)
            if not left:
                return
    raise UserError(f"{left:,} of the cache's examples are not in data.sources; name the files that it was made from")


def _tokens(example: Example) -> Tokens:
    assert example.weights is not None
    return example.ids.tolist(), example.weights.numpy()


def _key(tokens: Tokens) -> bytes:
    return hashed(id_bytes(tokens[0]), tokens[1].astype("<f4").tobytes())


def _describe(meta: dict[str, Any]) -> None:
    console.say(
        f"The student has another tokenizer: {meta['matched']:.0%} of its trained tokens are matched with the "
        "teacher's, and the others get cross-entropy"
    )
    for reason, count in meta["counts"].items():
        if reason in ADVICE:
            console.warn(f"with the student's template, {count:,} {reason}. {ADVICE[reason]}")
        else:
            console.say(f"  {count:,} {reason}")
    if meta["matched"] < LOW_SHARE:
        console.warn(
            "so few tokens are matched that this is mostly task: sft; "
            "choose a student that splits this text more as the teacher does"
        )
