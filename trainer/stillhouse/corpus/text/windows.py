"""train.bin and val.bin as examples."""

from pathlib import Path

import numpy as np
import torch

from stillhouse import console
from stillhouse.corpus.examples import Corpus, Example
from stillhouse.corpus.store import map_file
from stillhouse.corpus.text.token_files import id_type, read_meta
from stillhouse.errors import UserError
from stillhouse.files import storage, stored_json
from stillhouse.recipe.data import Data

SCAN_TOKENS = 2**22
DTYPES = {"uint16": "<u2", "uint32": "<u4", "int64": "<u8"}  # unsigned, so that a negative id is refused as too large
LARGEST_VOCABULARY = 2**19
FEWEST_TO_JUDGE = 16  # bytes


class Windows:
    """A token file cut into windows of `length` + 1 ids.

    Each window starts with the last token of the one before, so that every token is predicted once.
    """

    def __init__(self, path: Path, dtype: str, length: int, most: int | None = None) -> None:
        if path.stat().st_size % np.dtype(dtype).itemsize:
            raise UserError(f"{path} is not a whole number of {np.dtype(dtype).name} ids; is it cut short?")
        self.path, self.length = path, length
        stop = None if most is None else most * length + 1
        self.ids = np.asarray(map_file(path, dtype))[:stop]
        self.tokens = max(len(self.ids) - 1, 0)

    def __len__(self) -> int:
        return -(-self.tokens // self.length)  # rounded up

    def __getitem__(self, index: int) -> Example:
        start = index * self.length
        window = self.ids[start:][: self.length + 1]
        ids = torch.from_numpy(window.astype(np.int64))
        weights = torch.ones(len(ids))
        weights[0] = 0
        return Example(ids, f"{self.path}:{start}", weights)

    def size(self, index: int) -> int:
        return min(self.length, self.tokens - index * self.length)

    def weight(self, index: int) -> float:
        return float(self.size(index))


def holds_token_files(data: Data) -> bool:
    found = [Path(source.path, "train.bin").is_file() for source in data.sources]
    if any(found) and len(found) > 1:
        raise UserError("a folder with train.bin is used as it is, so it must be the only source")
    return any(found)


def open_token_files(folder: Path, data: Data, vocabulary: int | None) -> Corpus:
    """`vocabulary` is the number of ids, if it is known. It helps to tell the dtype of files without our meta.json."""
    paths = [folder / "train.bin", folder / "val.bin"]
    if not paths[1].is_file():
        raise UserError(f"{folder} has train.bin but no val.bin; add it (it may be empty)")
    meta = read_meta(folder)
    if meta and (meta["dtype"] != id_type(meta["vocab_size"]) or vocabulary not in (None, meta["vocab_size"])):
        raise stored_json.altered(folder / "meta.json", "vocab_size is not that of its ids and its tokenizer")
    usual = meta.get("dtype") or id_type(vocabulary or 0)
    dtype = usual if meta else _foreign_dtype(paths[0], data, vocabulary or 0)
    train = Windows(paths[0], dtype, data.max_len, data.limit)
    val = Windows(paths[1], dtype, data.max_len, data.val_size)
    if not len(train):
        raise UserError(f"{paths[0]} holds fewer than two tokens")
    largest = meta["vocab_size"] - 1 if meta else max(_largest_id(path, dtype) for path in paths)
    digests = [storage.digest(path) for path in paths]
    identity = [digests, data.max_len, data.limit, data.val_size]
    if dtype != usual:
        identity.append(dtype)
    fingerprint = storage.fingerprint(identity)
    return Corpus({"train": train, "val": val}, [[len(train), train.tokens]], fingerprint, train.size(0), largest)


def _foreign_dtype(path: Path, data: Data, vocabulary: int) -> str:
    """The source's `dtype`, or else the widest type in which the file's first bytes are plausible ids.

    Narrow ids that are read as wide ones join into numbers far beyond any vocabulary.
    """
    if data.sources and data.sources[0].dtype != "auto":
        return DTYPES[data.sources[0].dtype]
    usual = id_type(vocabulary)
    with path.open("rb") as file:
        head = file.read(SCAN_TOKENS)
    if len(head) < FEWEST_TO_JUDGE or not any(head):
        return usual
    # The ids of a tiny vocabulary, such as DNA's, are small enough to join into plausible ones.
    is_tiny = _largest_in(head, "<u2") < 256 and vocabulary <= 2**16
    bound = 256 if is_tiny else max(vocabulary, LARGEST_VOCABULARY)
    for name in ("int64", "uint32"):
        if _largest_in(head, DTYPES[name]) < bound:
            if DTYPES[name] != usual:
                console.say(
                    f"{path.parent}: the ids look like {name}, and are read so; the source's `dtype` decides it"
                )
            return DTYPES[name]
    if usual != "<u2":
        raise UserError(
            f"{path}: a vocabulary of {vocabulary:,} needs uint32 ids, but read so, some are far beyond it; "
            "if they are uint16, set `dtype: uint16` in the source"
        )
    return usual


def _largest_in(content: bytes, dtype: str) -> int:
    count = len(content) // np.dtype(dtype).itemsize
    return int(np.frombuffer(content, dtype, count).max())


def _largest_id(path: Path, dtype: str) -> int:
    with path.open("rb") as file:
        chunks = iter(lambda: file.read(SCAN_TOKENS), b"")
        return max((_largest_in(chunk, dtype) for chunk in chunks), default=0)
