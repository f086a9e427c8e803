"""The token store: tokenised prompts or chats in memory-mapped files, with their split."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NotRequired

import numpy as np
import torch
from typing_extensions import TypedDict

from stillhouse import console
from stillhouse.corpus import bundled_prompts
from stillhouse.corpus.examples import SPLITS, Corpus, Example, Examples, Subset
from stillhouse.corpus.held_out import HeldOut, held_out
from stillhouse.corpus.keys import id_bytes, short_key
from stillhouse.corpus.readers.files import is_picture
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.splits import ROLES, prompt_keys, split_rows
from stillhouse.errors import UserError
from stillhouse.files import storage, stored_json
from stillhouse.files.stored_json import Fingerprint, Total
from stillhouse.migrations import records
from stillhouse.recipe.data import Data

VERSION = 1
ROW = np.dtype(
    [
        ("start", "<u8"),
        ("size", "<u4"),
        ("masked", "<u4"),
        ("weight", "<f8"),
        ("text_start", "<u8"),
        ("text_size", "<u4"),
        ("key", "<u8"),  # a hash of the ids, by which duplicates are found
        ("role", "u1"),
        ("source", "<u4"),
        ("file", "<u4"),
        ("line", "<u8"),
    ]
)


@dataclass
class Entry:
    """An example on its way into the store."""

    ids: list[int] | np.ndarray
    weights: np.ndarray | None = None
    text: str = ""
    masked: int = 0
    role: str = "pool"
    source: int = 0
    file: int = 0
    line: int = 0
    key_ids: list[int] | None = None  # what its copies are found by, if not by `ids`
    prompts: Sequence[str] = ()  # the texts that the split may know it by, the likeliest first; by default its key


Entries = Callable[[Reader, Data], Iterable[Entry]]


def map_file(path: Path, dtype: str | np.dtype) -> np.ndarray:
    """A read-only memory map of the file. An empty file, which cannot be mapped, gives an empty array."""
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)


class Meta(TypedDict):
    version: Total
    reading: NotRequired[Total]
    fingerprint: Fingerprint
    sources: list[tuple[Total, Total]]
    longest: Total
    largest_id: Total
    counts: dict[str, Total]
    files: list[str]
    probes: list[str]


def read_meta(folder: Path) -> dict[str, Any]:
    return storage.read_json(folder / "meta.json", Meta, VERSION)


class TokenStore:
    def __init__(self, folder: Path, file_names: list[str] | None = None, probes: list[str] | None = None) -> None:
        """`file_names` are the sources' present names, for when they have moved since the store was made."""
        self.folder, self.meta = folder, read_meta(folder)
        self.file_names, self.probes = file_names or self.meta["files"], probes or self.meta["probes"]
        self.index = np.asarray(map_file(folder / "index.bin", ROW))  # a plain array is much quicker to index
        self._ids = np.asarray(map_file(folder / "ids.bin", "<u4"))
        self._weights = np.asarray(map_file(folder / "weights.bin", "<f4"))
        self._texts = np.asarray(map_file(folder / "texts.bin", "u1"))
        self.rows = {split: records.rows_of_split(folder / f"{split}.npy") for split in SPLITS}
        found = _sizes(self.index, self.rows, len(self.meta["sources"]) or 1) | {"largest_id": int(self._ids.max())}
        if wrong := [key for key, value in found.items() if self.meta[key] != value]:
            raise stored_json.altered(folder / "meta.json", f"{wrong[0]} cannot be right")

    def example(self, row: int) -> Example:
        entry = self.index[row]
        tokens = slice(int(entry["start"]), int(entry["start"] + entry["size"]))
        text_bytes = self._texts[int(entry["text_start"]) :][: entry["text_size"]]
        text = text_bytes.tobytes().decode()
        kind = ROLES[entry["role"]]
        if kind in ("pool", "val", "test"):
            file = self.file_names[entry["file"]]
            source = f"{file}:{entry['line']}"
            kind = Path(file).stem if kind == "test" else kind
        else:
            if kind == "probe":  # a probe's `line` is its position among the recipe's probes
                kind = self.probes[entry["line"]]
            source = f"recipe ({kind})"
        ids = torch.from_numpy(self._ids[tokens].astype(np.int64))
        weights = torch.tensor(self._weights[tokens]) if len(self._weights) else None
        return Example(ids, source, weights, text, kind, int(entry["masked"]))

    def corpus(self) -> Corpus:
        splits: dict[str, Examples] = {name: Subset(self.index, rows, self.example) for name, rows in self.rows.items()}
        return Corpus(
            splits, self.meta["sources"], self.meta["fingerprint"], self.meta["longest"], self.meta["largest_id"]
        )


def open_store(
    cache_dir: Path,
    identity: Mapping[str, object],
    reader: Reader,
    data: Data,
    entries: Entries,
    own: str | None = None,
    is_current: Callable[[TokenStore], bool] = lambda store: True,
) -> TokenStore:
    """The store with this identity, which is made from `entries` if it is not there yet, or is outdated.

    `own` is the fingerprint of the one that the run has been trained on so far.
    """
    val_reader = Reader(held_out(data), reader.documents)
    if data.validation:
        identity = {**identity, "validation": val_reader.fingerprint()}
    if pictures := [Path(name).name for name in reader.names + val_reader.names if is_picture(Path(name))]:
        identity = {**identity, "pictures": storage.fingerprint(pictures)}  # an example knows its file by its number
    bundled_names = bundled_prompts.file_names() if data.bundled_prompts is True else []
    if bundled_names:
        identity = {**identity, "bundled": bundled_prompts.fingerprint()}
    names = reader.names + bundled_names + val_reader.names

    def opened(fingerprint: str) -> TokenStore:
        return TokenStore(cache_dir / f"tokens-{fingerprint}", names, list(data.probes))

    def is_outdated(fingerprint: str) -> bool:
        folder = cache_dir / f"tokens-{fingerprint}"
        if storage.damage(folder):
            return False
        return not (records.is_read_as_today(read_meta(folder)) and is_current(opened(fingerprint)))

    def write(draft: Path) -> None:
        val_entries = _val_entries(val_reader, data, entries, first_file=len(names) - len(val_reader.names))
        largest_id, prompts = _write_entries(draft, chain(entries(reader, data), val_entries))
        reader.require_unchanged()
        val_reader.require_unchanged()
        val_counts = Counter({f"{reason} in data.validation": count for reason, count in val_reader.counts.items()})
        unique = identity["reading"] == "prompts" and not isinstance(data, HeldOut)
        meta = _write_splits(draft, prompts, data, reader.counts + val_counts, unique) | {"largest_id": largest_id}
        meta |= {"files": names, "probes": list(data.probes), "identity": identity}
        header = {"version": VERSION, "reading": records.READERS_VERSION, "fingerprint": fingerprint}
        storage.write_json(draft / "meta.json", header | meta)

    fingerprint = storage.free_fingerprint(storage.fingerprint([VERSION, identity]), is_outdated, own)
    storage.build_once(cache_dir / f"tokens-{fingerprint}", write)
    return opened(fingerprint)


def _val_entries(reader: Reader, data: Data, entries: Entries, first_file: int) -> Iterator[Entry]:
    """The examples of `data.validation`, whose files are numbered after those of the sources."""
    if not data.validation:
        return
    count = 0
    for entry in entries(reader, held_out(data)):
        if entry.role == "pool":
            count += 1
            yield replace(entry, role="val", file=first_file + entry.file)
    if not count:
        reasons = ", ".join(f"{n:,} {reason}" for reason, n in (+reader.counts).items()) or "there are no records"
        raise UserError(f"nothing to validate on in {', '.join(source.path for source in data.validation)}: {reasons}")


def _write_entries(folder: Path, entries: Iterable[Entry]) -> tuple[int, np.ndarray]:
    """Writes the store's .bin files. Returns the largest token id, and the key of each entry's prompt."""
    start = text_start = largest_id = 0
    candidates, counts = array("Q"), array("q")
    with ExitStack() as stack:
        names = ("index", "ids", "weights", "texts")
        index, id_file, weight_file, text_file = (
            stack.enter_context((folder / f"{name}.bin").open("wb")) for name in names
        )
        update = stack.enter_context(console.progress("tokenising", None))
        for count, entry in enumerate(entries, 1):
            ids, text = np.asarray(entry.ids, "<u4"), entry.text.encode()
            key = short_key(id_bytes(ids if entry.key_ids is None else entry.key_ids))
            own = [short_key(prompt.encode()) for prompt in dict.fromkeys(entry.prompts)] or [key]
            candidates.extend(own)
            counts.append(len(own))
            weight = float(len(ids))
            if entry.weights is not None:
                weights = entry.weights.astype("<f4")
                weight = float(weights.sum(dtype=np.float64)) or 1.0  # an encoder may have only a pooled target
                weight_file.write(weights.tobytes())
            place = (ROLES.index(entry.role), entry.source, entry.file, entry.line)
            row = np.array((start, len(ids), entry.masked, weight, text_start, len(text), key, *place), ROW)
            index.write(row.tobytes())
            id_file.write(ids.tobytes())
            text_file.write(text)
            start += len(ids)
            text_start += len(text)
            largest_id = max(largest_id, int(ids.max()))
            update(count, "examples")
    return largest_id, prompt_keys(np.asarray(candidates), np.asarray(counts))


def _write_splits(
    folder: Path, prompts: np.ndarray, data: Data, counts: Counter[str], unique: bool
) -> dict[str, object]:
    """Writes each split's row numbers, and returns their statistics for meta.json."""
    index = np.fromfile(folder / "index.bin", ROW)  # not mapped, since its folder is about to be renamed
    rows = split_rows(index, prompts if data.split_by == "prompt" else index["key"], data, counts, unique)
    for split in SPLITS:  # that of ComfyUI is made from the others, after the store
        np.save(folder / f"{split}.npy", rows.get(split, np.empty(0, int)))
    source_count = len(data.sources) + (data.bundled_prompts is True)
    return _sizes(index, rows, source_count) | {"counts": dict(+counts)}  # unary plus drops the zeros


def _sizes(index: np.ndarray, rows: dict[str, np.ndarray], source_count: int) -> dict[str, object]:
    """Each source's training examples and tokens, and the size of the longest example."""
    sources, sizes = index["source"][rows["train"]], index["size"][rows["train"]]
    examples, tokens = (np.bincount(sources, weights, source_count).astype(int) for weights in (None, sizes))
    return {
        "sources": np.stack([examples, tokens], 1).tolist(),
        "longest": int(index["size"][np.concatenate(list(rows.values()))].max()),
    }
