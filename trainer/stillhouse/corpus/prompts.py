"""Prompts for an encoder, from the sources and from the recipe."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from stillhouse.corpus.readers.records import Reader, only_text
from stillhouse.corpus.store import Entry
from stillhouse.recipe.data import Data

T = TypeVar("T")
COLUMNS = ("prompt", "text", "caption")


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
    """Entries without ids: the recipe's own prompts, and then those of the sources."""
    yield Entry([], role="empty")
    yield from (Entry([], text=text, role="neg") for text in dict.fromkeys(data.negatives) if text)
    yield from (Entry([], text=text, role="probe", line=i) for i, text in enumerate(data.probes.values()))
    for index in range(len(reader.sources)):
        for record, text in reader.read(index, lambda record, source: only_text(record, source, COLUMNS).strip()):
            if text:
                yield Entry([], text=text, source=index, file=record.file, line=record.line, prompts=[text])
            else:
                reader.counts["empty prompts skipped"] += 1
