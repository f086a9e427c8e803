"""A spool holds one source's tokens on disk. It grows on demand, and a killed job continues where it stopped."""

from collections.abc import Container, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

import numpy as np

from stillhouse.corpus.held_out import documents
from stillhouse.corpus.readers.records import Reader, Record, only_text
from stillhouse.corpus.store import map_file
from stillhouse.corpus.text.documents import DocumentEncoder
from stillhouse.errors import UserError
from stillhouse.files import disks, ownership, storage

BATCH_CHARACTERS = 2**19
BATCH_RECORDS = 4096
COLUMNS = ("text", "content")

Records = list[tuple[Record, str]]


def read_texts(reader: Reader, index: int) -> Generator[tuple[Record, str], None, None]:
    if wrong := reader.sources[index].columns.keys() & {"completion", "messages"}:
        raise UserError(f"columns.{min(wrong)} is for chats, which task: sft reads; plain text comes from columns.text")
    return reader.read(index, lambda record, source: only_text(record, source, COLUMNS))


class Spool:
    """The files of source N.

    `N.ids` holds the tokens, `N.ends` the position at which each document ends, and `N.json` how much of both is safely
    on disk. Anything beyond that is cut off when the spool is opened.
    """

    def __init__(
        self,
        folder: Path,
        reader: Reader,
        index: int,
        encoder: DocumentEncoder,
        dtype: str,
        vocabulary: int,
        held_out: Container[int] = (),
    ) -> None:
        """`held_out` has the beginnings of the documents that are left out, as `held_out.documents` hashes them."""
        self.reader, self.encoder, self.dtype, self.vocabulary = reader, encoder, np.dtype(dtype), vocabulary
        self.ids_path = folder / f"{index}.ids"
        self.ends_path = folder / f"{index}.ends"
        self._state_path = folder / f"{index}.json"
        state = storage.read_json(self._state_path) if self._state_path.exists() else {}
        self.records = state.get("records", 0)
        self.tokens = state.get("tokens", 0)
        self.documents = state.get("documents", 0)
        self.exhausted = state.get("exhausted", False)
        for path, size in ((self.ids_path, self.tokens * self.dtype.itemsize), (self.ends_path, self.documents * 8)):
            path.touch()
            ownership.cut_back(path, size)
        self._texts = read_texts(reader, index)
        self._pool = ThreadPoolExecutor(2)
        self._encoded = self._encode_ahead(islice(self._small_inputs(held_out), self.records, None))

    def _small_inputs(self, held_out: Container[int]) -> Iterator[tuple[Record, str]]:
        for record, text, start in documents(self._texts):
            if start not in held_out:
                yield record, text
            elif not record.before:
                self.reader.counts["training documents dropped, as data.validation has them"] += 1

    def _encode_ahead(self, texts: Iterator[tuple[Record, str]]) -> Iterator[tuple[Records, list[list[int]]]]:
        """Reads the next batch while the tokenizer's threads work on this one."""
        waiting: tuple[Records, Future[list[list[int]]]] | None = None
        while batch := _take(texts):
            started = batch, self._pool.submit(self.encoder.encode, batch)
            if waiting:
                yield waiting[0], waiting[1].result()
            waiting = started
        if waiting:
            yield waiting[0], waiting[1].result()

    def grow(self) -> None:
        """Tokenises one more batch, or finds that the source has ended."""
        batch, pieces = next(self._encoded, ([], []))
        # The spool outlives this job, so it must not take tokens from a file that has changed. At the end of the source
        # all files are checked, because a change may have made it end early.
        files_read = {record.file for record, _ in batch}
        self.reader.require_unchanged(files_read or None)
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        ids = np.fromiter(chain.from_iterable(pieces), np.int64, lengths.sum())
        if len(ids) and ids.max() >= self.vocabulary:
            record = next(record for (record, _), piece in zip(batch, pieces, strict=True) if ids.max() in piece)
            raise UserError(
                f"{self.reader.where(record)}: the tokenizer gives id {ids.max()}, "
                f"beyond its vocabulary of {self.vocabulary}"
            )
        is_last_piece = np.array([not record.more for record, _ in batch], bool)
        ends = (self.tokens + lengths.cumsum())[is_last_piece & (lengths > 0)]
        for path, values in ((self.ids_path, ids.astype(self.dtype)), (self.ends_path, ends.astype("<i8"))):
            with path.open("ab") as file:
                file.write(values.tobytes())
            disks.sync(path)
        self.records += len(batch)
        self.tokens += len(ids)
        self.documents += len(ends)
        self.exhausted = not batch
        state = {name: getattr(self, name) for name in ("records", "tokens", "documents", "exhausted")}
        storage.write_json(self._state_path, state)

    def ends(self) -> np.ndarray:
        """[documents]: the position after each document's last token."""
        return map_file(self.ends_path, "<i8")

    def close(self) -> None:
        self._pool.shutdown()
        self._texts.close()


def _take(texts: Iterator[tuple[Record, str]]) -> Records:
    batch, characters = [], 0
    for item in texts:
        batch.append(item)
        characters += len(item[1])
        if characters >= BATCH_CHARACTERS or len(batch) == BATCH_RECORDS:
            break
    return batch
