"""Reading a finished teacher cache, ours or a `.pt` one."""

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from stillhouse.corpus.examples import SPLITS, Corpus, Example, Examples, Subset, first_use
from stillhouse.errors import UserError, first_line
from stillhouse.files import storage, stored_json
from stillhouse.migrations import first_caches
from stillhouse.models.kernels.head import Head
from stillhouse.targets import pt
from stillhouse.targets.consistency import contradiction
from stillhouse.targets.meta import META, PLAN, damaged_files, read_meta
from stillhouse.targets.schema import LOGITS_KIND
from stillhouse.targets.shard import HEAD, UNREADABLE, Shard
from stillhouse.targets.view import INDEX, View


class TargetCache:
    """All examples of a cache: training, validation, the empty and negative prompts, the probes, the test set."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = folder = Path(folder).expanduser()
        if not (folder / META).is_file():
            if (folder / PLAN).exists():
                raise UserError(f"{folder} is not finished; run `cache` again")
            raise UserError(f"{folder} holds no teacher cache")
        self.is_pt = pt.holds_one(folder)
        with self._refusing_garbage():
            self.meta, self.index = pt.describe(folder) if self.is_pt else _open_whole(folder)
            files = self.meta["files"]
            self._shard = cache(lambda number: Shard(folder / files[number]["name"]))  # a header is small
            if self.is_pt:
                self._read = pt.reader(folder, files)
            else:
                self._read = first_caches.reader(self.meta, self._shard) or View(folder, self._shard).example
            self._id_limit = min(self.meta["largest_id"] + 1, self.meta.get("vocabulary", math.inf))
            counts = [self.meta[f"n_{split}"] for split in SPLITS]
            if problem := contradiction(folder, self.meta, self.index, counts, self.read(0)):
                raise stored_json.altered(folder / META, problem)

    @contextmanager
    def _refusing_garbage(self) -> Iterator[None]:
        """Files with sound checksums may still not be ours, since anyone can write a checksum."""
        try:
            yield
        except UNREADABLE as error:
            raise stored_json.altered(self.folder, f"{type(error).__name__}: {first_line(error)}") from error

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: int) -> Example:
        return self.read(range(len(self))[index])

    def __iter__(self) -> Iterator[Example]:
        return map(self.read, range(len(self)))

    def read(self, index: int, with_targets: bool = True) -> Example:
        with self._refusing_garbage():
            example = self._read(index, with_targets)
            if example.ids.numpy().max() >= self._id_limit:
                raise ValueError(f"{example.source} has a token beyond the cache's vocabulary")
        return example

    def corpus(self, change: Callable[[int, Example], Example] | None = None, with_targets: bool = True) -> Corpus:
        """The cache as a corpus. If given, `change(index, example)` transforms each example as it is read."""

        def read(index: int) -> Example:
            example = self.read(index, with_targets)
            return change(index, example) if change else example

        splits: dict[str, Examples] = {}
        start = 0
        for split in SPLITS:
            splits[split] = Subset(self.index, range(start, start + self.meta[f"n_{split}"]), read)
            start += len(splits[split])
        return Corpus(splits, *(self.meta[key] for key in ("sources", "fingerprint", "longest", "largest_id")))

    def first_use(self, marked: Tensor) -> tuple[str, int] | None:
        """The source and the id of the first token for which `marked[id]` holds."""
        by_shard = (self._shard(number).read("ids").long() for number in range(len(self.meta["files"])))
        # This is much quicker than reading the examples. A shard may also hold rows that we do not use.
        if not any(marked[ids[ids < len(marked)]].any() for ids in by_shard):
            return None
        return first_use(self.corpus(with_targets=False), marked)

    @property
    def tokenizer_folder(self) -> Path | None:
        folder = self.folder / "tokenizer"
        return folder if folder.is_dir() else None

    def head(self) -> Head:
        tensors = load_file(self.folder / HEAD)
        return Head(tensors["weight"], tensors.get("bias"), **self.meta["head"])

    def to_pt(self, folder: Path) -> None:
        is_of_logits = self.meta["identity"]["task"] == LOGITS_KIND
        if is_of_logits or "pipeline" in self.meta or self.meta["prompts"]["padding"] == "masked":
            raise UserError(
                "the .pt layout has no place for an output head, an attention mask or a pipeline's positions, "
                "so this cache cannot go into it"
            )
        storage.require_empty(folder, "--to-pt")
        with storage.atomic(folder.resolve(), folder=True) as draft:
            pt.write_pt(draft, self.corpus().splits, self.meta)
            if self.tokenizer_folder:
                shutil.copytree(self.tokenizer_folder, draft / "tokenizer")


def _open_whole(folder: Path) -> tuple[dict[str, Any], np.ndarray]:
    meta = read_meta(folder) or {}
    if damaged := damaged_files(folder, meta) if "files" in meta else [META]:
        raise UserError(
            f"{folder / damaged[0]} is missing or damaged; "
            "run `cache` where the teacher and the sources are, or copy it again"
        )
    return meta, np.load(folder / INDEX, mmap_mode="r")
