"""Prompts for an encoder, from the recipe, the sources and the bundled ones."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

from stillhouse.corpus import bundled_prompts
from stillhouse.corpus.keys import short_key
from stillhouse.corpus.readers.records import Reader, only_text
from stillhouse.corpus.splits import BEYOND_LIMIT, DEFAULT_VAL_SIZE, ranks
from stillhouse.corpus.store import Entry
from stillhouse.recipe.data import Data

T = TypeVar("T")
COLUMNS = ("prompt", "text", "caption")
WITH_SPARES = 1.2  # a tokenizer that lacks a script makes duplicates of its prompts


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])


def prompt_entries(
    reader: Reader, data: Data, encode: Callable[[list[str]], list[tuple[list[int], int, bool]]]
) -> Iterator[Entry]:
    """Tokenises the prompts. For each text, `encode` returns (ids, number of masked positions, was it truncated)."""
    for batch in batched(texts_of(reader, data), 1024):
        encoded = encode([entry.text for entry in batch])
        for entry, (ids, masked, was_cut) in zip(batch, encoded, strict=True):
            entry.ids, entry.masked = ids, masked
            reader.counts["prompts cut at max_len"] += was_cut
            yield entry


def texts_of(reader: Reader, data: Data) -> Iterator[Entry]:
    """Entries without ids: the recipe's own prompts, then those of the sources, and then any bundled ones."""
    yield Entry([], role="empty")
    yield from (Entry([], text=text, role="neg") for text in dict.fromkeys(data.negatives) if text)
    yield from (Entry([], text=text, role="probe", line=i) for i, text in enumerate(data.probes.values()))
    for index in range(len(reader.sources)):
        for record, text in reader.read(index, lambda record, source: only_text(record, source, COLUMNS).strip()):
            if text:
                yield Entry([], text=text, source=index, file=record.file, line=record.line, prompts=[text])
            else:
                reader.counts["empty prompts skipped"] += 1
    if data.bundled_prompts is True:
        for role, prompts in (("pool", _bundled_for_training(reader, data)), ("test", bundled_prompts.read("test"))):
            for text, file, line in prompts:
                source, file = len(reader.sources), len(reader.names) + file
                yield Entry([], text=text, role=role, source=source, file=file, line=line, prompts=[text])


def _bundled_for_training(reader: Reader, data: Data) -> list[bundled_prompts.Prompt]:
    """Only those that `data.limit` can choose, since a pipeline takes a minute to read them all."""
    prompts = list(bundled_prompts.read("train"))
    if not data.limit:
        return prompts
    keys = np.array([short_key(prompt.text.encode()) for prompt in prompts], np.uint64)
    needed = data.limit + max(data.val_size or 0, DEFAULT_VAL_SIZE)
    chosen = ranks(keys, data.seed).argsort()[: round(WITH_SPARES * needed)]
    reader.counts[BEYOND_LIMIT] += len(prompts) - len(chosen)
    return [prompts[i] for i in sorted(chosen)]
