"""Reading a finished teacher cache, ours or a `.pt` one."""

import shutil
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
from safetensors.torch import load_file
from torch import Tensor

from stillhouse import storage
from stillhouse.corpus.examples import SPLITS, Corpus, Example, Examples, Subset, first_use
from stillhouse.errors import UserError
from stillhouse.models.kernels.head import Head
from stillhouse.targets import pt
from stillhouse.targets.meta import LOGITS_KIND, META, damaged_files, read_meta
from stillhouse.targets.shard import Shard
from stillhouse.targets.view import INDEX, LABELS, View

VERSION = 2
OPEN_PT_SHARDS = 512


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
            self._require_whole()
            self.index = np.load(folder / INDEX, mmap_mode="r")
        elif "shards" in self.meta:
            self.meta, self.index = pt.describe(folder, self.meta)
        else:
            raise UserError(f"{folder}/meta.json does not describe a teacher cache")
        files = self.meta["files"]
        # A shard's header is small, so all of them stay open. A `.pt` shard keeps its texts and a memory map.
        self._shard = cache(lambda number: Shard(self.folder / files[number]["name"]))
        self._pt_shard = lru_cache(OPEN_PT_SHARDS)(lambda number: pt.PtShard(self.folder / files[number]["name"]))
        self._view = View(folder, self._shard) if LABELS in self.meta.get("extras", ()) else None
        # Without a view, each shard belongs to one split, and the shards hold the examples in order.
        self._starts = [0, *accumulate(file["examples"] for file in files)]

    def _require_whole(self) -> None:
        if self.meta:
            storage.check_version(self.meta, VERSION, self.folder)
        damaged = damaged_files(self.folder, self.meta) if "files" in self.meta else [META]
        if damaged:
            raise UserError(
                f"{self.folder / damaged[0]} is missing or damaged; "
                "run `cache` where the teacher and the sources are, or copy it again"
            )

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, index: int) -> Example:
        return self.read(range(len(self))[index])

    def __iter__(self) -> Iterator[Example]:
        return map(self.read, range(len(self)))

    def read(self, index: int, with_targets: bool = True) -> Example:
        if self._view:
            return self._view.example(index, with_targets)
        number = bisect_right(self._starts, index) - 1
        row = index - self._starts[number]
        if self.meta["files"][number]["name"].endswith(".safetensors"):
            return self._shard(number).labelled(row, with_targets)
        return self._pt_shard(number)[row]

    def corpus(self, change: Callable[[int, Example], Example] | None = None, with_targets: bool = True) -> Corpus:
        """The cache as a corpus. If given, `change(index, example)` transforms each example as it is read."""

        def read(index: int) -> Example:
            example = self.read(index, with_targets)
            return change(index, example) if change else example

        splits: dict[str, Examples] = {}
        start = 0
        for split in SPLITS:
            splits[split] = Subset(self.index, range(start, start + self._count(split)), read)
            start += len(splits[split])
        return Corpus(splits, *(self.meta[key] for key in ("sources", "fingerprint", "longest", "largest_id")))

    def _count(self, split: str) -> int:
        if self._view:
            return self.meta[f"n_{split}"]
        return sum(file["examples"] for file in self.meta["files"] if file["split"] == split)

    def first_use(self, marked: Tensor) -> tuple[str, int] | None:
        """The source and the id of the first token for which `marked[id]` holds."""
        by_shard = (self._shard(number).read("ids").long() for number in range(len(self.meta["files"])))
        # This is much quicker than reading the examples. A shared shard may also hold some that we do not use.
        if not any(marked[ids[ids < len(marked)]].any() for ids in by_shard):
            return None
        return first_use(self.corpus(with_targets=False), marked)

    @property
    def tokenizer_folder(self) -> Path | None:
        folder = self.folder / "tokenizer"
        return folder if folder.is_dir() else None

    def head(self) -> Head:
        tensors = load_file(self.folder / "head.safetensors")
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
