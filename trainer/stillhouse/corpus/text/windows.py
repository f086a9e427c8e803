"""train.bin and val.bin as examples."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from stillhouse import storage
from stillhouse.corpus.examples import Corpus, Example
from stillhouse.corpus.store import map_file
from stillhouse.corpus.text.token_files import VERSION, id_type
from stillhouse.errors import UserError
from stillhouse.recipe.data import Data

SCAN_TOKENS = 2**22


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


def read_meta(folder: Path) -> dict[str, Any]:
    """Our meta.json, or nothing for token files that another tool wrote."""
    meta = storage.read_json(folder / "meta.json") if (folder / "meta.json").exists() else {}
    if not isinstance(meta, dict) or "identity" not in meta:
        return {}
    storage.check_version(meta, VERSION, folder)
    return meta


def open_token_files(folder: Path, data: Data, vocabulary: int | None) -> Corpus:
    """For files without our meta.json, `vocabulary` decides the ids' dtype. If it is None, they are uint16."""
    paths = [folder / "train.bin", folder / "val.bin"]
    if not paths[1].is_file():
        raise UserError(f"{folder} has train.bin but no val.bin; add it (it may be empty)")
    meta = read_meta(folder)
    dtype = meta.get("dtype") or id_type(vocabulary or 0)
    train = Windows(paths[0], dtype, data.max_len, data.limit)
    val = Windows(paths[1], dtype, data.max_len, data.val_size)
    if not len(train):
        raise UserError(f"{paths[0]} holds fewer than two tokens")
    largest = meta["vocab_size"] - 1 if meta else max(_largest_id(path, dtype) for path in paths)
    digests = [storage.digest(path) for path in paths]
    mark = storage.fingerprint([digests, data.max_len, data.limit, data.val_size])
    return Corpus({"train": train, "val": val}, [[len(train), train.tokens]], mark, train.size(0), largest)


def _largest_id(path: Path, dtype: str) -> int:
    with path.open("rb") as file:
        chunks = iter(lambda: file.read(SCAN_TOKENS), b"")
        return max((int(np.frombuffer(chunk, dtype).max()) for chunk in chunks), default=0)
