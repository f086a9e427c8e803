"""Reading a finished teacher cache, ours or a `.pt` one."""

import shutil
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from stillhouse import storage
from stillhouse.corpus.examples import SPLITS, Corpus, Example, Examples, Subset
from stillhouse.errors import UserError
from stillhouse.models.kernels.head import Head
from stillhouse.targets import pt
from stillhouse.targets.meta import META, damaged_files, read_meta
from stillhouse.targets.shard import Shard

VERSION = 1
OPEN_SHARDS = 512


class TargetCache:
    """All examples of a cache: training, validation, the empty and negative prompts, then the probes."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = folder = Path(folder).expanduser()
        if not (folder / "meta.json").is_file():
            if (folder / "plan.json").exists():
                raise UserError(f"{folder} is not finished; run `cache` again")
            raise UserError(f"{folder} holds no teacher cache")
        self.meta = read_meta(folder) or {}
        if not self.meta or "identity" in self.meta:
            if self.meta:
                storage.check_version(self.meta, VERSION, folder)
            damaged = damaged_files(folder, self.meta) if "files" in self.meta else [META]
            if damaged:
                raise UserError(
                    f"{folder / damaged[0]} is missing or damaged; "
                    "run `cache` where the teacher and the sources are, or copy it again"
                )
            self.index = np.load(folder / "index.npy", mmap_mode="r")
        elif "shards" in self.meta:
            self.meta, self.index = pt.describe(folder, self.meta)
        else:
            raise UserError(f"{folder}/meta.json does not describe a teacher cache")
        self._starts = [0, *accumulate(file["examples"] for file in self.meta["files"])]
        self._shard = lru_cache(OPEN_SHARDS)(self._open)

    def _open(self, number: int) -> Shard | pt.PtShard:
        path = self.folder / self.meta["files"][number]["name"]
        return Shard(path) if path.suffix == ".safetensors" else pt.PtShard(path)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self._shard(number)[index - self._starts[number]]

    def __iter__(self) -> Iterator[Example]:
        return (self[i] for i in range(len(self)))

    def corpus(self, change: Callable[[int, Example], Example] | None = None) -> Corpus:
        """The cache as a corpus. If given, `change(index, example)` transforms each example as it is read."""
        read = (lambda i: change(i, self[i])) if change else self.__getitem__
        splits: dict[str, Examples] = {}
        start = 0
        for split in SPLITS:
            count = sum(file["examples"] for file in self.meta["files"] if file["split"] == split)
            splits[split] = Subset(self.index, range(start, start + count), read)
            start += count
        return Corpus(splits, *(self.meta[key] for key in ("sources", "fingerprint", "longest", "largest_id")))

    def first_use(self, marked: Tensor) -> tuple[str, int] | None:
        """The source and the id of the first token for which `marked[id]` holds.

        Targets are read only from a shard that holds such a token.
        """
        for number, file in enumerate(self.meta["files"]):
            ids = Shard(self.folder / file["name"]).read("ids").long()
            if not marked[ids].any():
                continue
            for index in range(self._starts[number], self._starts[number + 1]):
                example = self[index]
                found = example.ids[marked[example.ids]]
                if len(found):
                    return example.source, int(found[0])
        return None

    @property
    def tokenizer_folder(self) -> Path | None:
        folder = self.folder / "tokenizer"
        return folder if folder.is_dir() else None

    def head(self) -> Head:
        tensors = load_file(self.folder / "head.safetensors")
        return Head(tensors["weight"], tensors.get("bias"), **self.meta["head"])

    def to_pt(self, folder: Path) -> None:
        if "head" in self.meta or self.meta["prompts"]["padding"] == "masked":
            raise UserError(
                "the .pt layout has no place for an output head or an attention mask, so this cache cannot go into it"
            )
        storage.require_empty(folder, "--to-pt")
        with storage.atomic(folder.resolve(), folder=True) as draft:
            pt.write_pt(draft, self.corpus().splits, self.meta)
            if self.tokenizer_folder:
                shutil.copytree(self.tokenizer_folder, draft / "tokenizer")
