"""`prepare` for pretraining: sources to train.bin and val.bin."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NotRequired

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from stillhouse import console
from stillhouse.corpus.held_out import documents, held_out
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.text.documents import DocumentEncoder
from stillhouse.corpus.text.mixing import Mixer, runs
from stillhouse.corpus.text.spool import Spool, read_texts
from stillhouse.files import disks, storage
from stillhouse.files.stored_json import Fingerprint, Size, Total
from stillhouse.migrations import records
from stillhouse.recipe import roles
from stillhouse.recipe.data import Data

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

VERSION = 1
RUN_TOKENS = 2**12  # sources take turns in runs of whole documents about this long
COPY_TOKENS = 2**20
FILES = {"train": "train.bin", "val": "val.bin"}


class SourceCounts(TypedDict):
    path: str
    ran_out: bool
    train_tokens: Total
    train_documents: Total
    val_tokens: Total


class Meta(TypedDict):
    version: Total
    reading: NotRequired[Total]
    sources: list[SourceCounts]
    train_tokens: Annotated[Total, Field(gt=0)]
    tokenizer: Fingerprint
    vocab_size: Size
    dtype: Literal["<u2", "<u4"]


def read_meta(folder: Path) -> dict[str, Any]:
    """Our meta.json, or nothing for token files that another tool wrote."""
    path = folder / "meta.json"
    meta = storage.read_json(path) if path.exists() else {}
    return storage.read_json(path, Meta, VERSION) if isinstance(meta, dict) and "identity" in meta else {}


def id_type(vocabulary: int) -> str:
    return "<u2" if vocabulary <= 2**16 else "<u4"


def prepare_token_files(
    cache_dir: Path,
    reader: Reader,
    data: Data,
    tokenizer: PreTrainedTokenizerFast,
    tokenizer_fingerprint: str,
    is_own: Callable[[Path], bool] = lambda folder: False,
) -> Path:
    """Writes the token files, unless they are cached, and returns their folder.

    `is_own` says whether the run has been trained on a folder, which it then keeps even if that is outdated.
    """
    identity = roles.cache_settings(data, roles.TOKEN_FILES)
    identity |= {
        "sources": reader.fingerprint(),
        "weights": [s.weight for s in data.sources],
        "tokenizer": tokenizer_fingerprint,
    }
    val_reader = Reader(held_out(data), documents=True)
    if data.validation:
        identity["validation"] = val_reader.fingerprint()

    def is_outdated(fingerprint: str) -> bool:
        folder = cache_dir / f"text-{fingerprint}"
        return not (storage.damage(folder) or records.is_read_as_today(read_meta(folder)) or is_own(folder))

    fingerprint = storage.free_fingerprint(storage.fingerprint([VERSION, identity]), is_outdated)
    folder, spool_folder = (
        cache_dir / f"text-{fingerprint}",
        cache_dir / f".text-{fingerprint}-{records.READERS_VERSION}.spool",
    )

    def write(draft: Path) -> None:
        spool_folder.mkdir(exist_ok=True)
        if data.validation:
            meta = _write_with_validation(draft, spool_folder, reader, val_reader, data, tokenizer)
        else:
            meta = _write(draft, spool_folder, reader, data, tokenizer)
        reader.require_unchanged()
        tokenizer.save_pretrained(draft / "tokenizer")
        meta |= {"tokenizer": tokenizer_fingerprint, "vocab_size": len(tokenizer), "dtype": id_type(len(tokenizer))}
        header = {"version": VERSION, "reading": records.READERS_VERSION, "fingerprint": fingerprint}
        storage.write_json(draft / "meta.json", {**header, **meta, "identity": identity})

    storage.build_once(folder, write)
    if spool_folder.exists():
        with disks.lock(spool_folder):
            storage.remove_private(spool_folder)
    return folder


def _write_with_validation(
    folder: Path, spool_folder: Path, reader: Reader, val_reader: Reader, data: Data, tokenizer: PreTrainedTokenizerFast
) -> dict[str, object]:
    """val.bin is all of `data.validation`, and train.bin has none of its documents."""
    val_spools = spool_folder / ".validation.spool"
    val_spools.mkdir(exist_ok=True)
    val = _write(folder, val_spools, val_reader, held_out(data), tokenizer, {"train": "val.bin"})
    sources = range(len(data.validation))
    fingerprints = {
        fingerprint for i in sources for _, text, fingerprint in documents(read_texts(val_reader, i)) if text.strip()
    }
    val_reader.require_unchanged()
    unsplit = data.model_copy(update={"val_tokens": 0})
    meta = _write(folder, spool_folder, reader, unsplit, tokenizer, {"train": "train.bin"}, fingerprints)
    return meta | {"val_tokens": val["train_tokens"]}


def _write(
    folder: Path,
    spool_folder: Path,
    reader: Reader,
    data: Data,
    tokenizer: PreTrainedTokenizerFast,
    files: Mapping[str, str] = FILES,
    left_out: Container[int] = (),
) -> dict[str, object]:
    """Writes the splits that `files` names, and returns their counts for meta.json."""
    encoder, dtype = DocumentEncoder(tokenizer, data, reader.counts), id_type(len(tokenizer))
    with ExitStack() as stack:
        spools = [
            stack.enter_context(closing(Spool(spool_folder, reader, i, encoder, dtype, len(tokenizer), left_out)))
            for i in range(len(data.sources))
        ]
        budget = data.train_tokens and data.train_tokens + (data.val_tokens or 0)
        already_spooled = sum(spool.tokens for spool in spools)
        update = stack.enter_context(console.progress("tokenising", budget, already_spooled))
        mixer = Mixer(spools, data, lambda tokens: update(min(tokens, budget or tokens), "tokens"))
        try:
            plan = mixer.plan()
        finally:
            for reason, count in reader.counts.items():
                console.say(f"  {count:,} {reason}")
    if repeats := _repeated_documents(spools, plan):
        console.warn(
            f"{repeats:,} validation documents are repeats of training documents, which flatters the loss; "
            "deduplicate the sources"
        )

    sources: list[dict[str, str | int]] = [
        {"path": source.path, "ran_out": i in mixer.ran_out} for i, source in enumerate(data.sources)
    ]
    for split, stretches in zip(("train", "val"), zip(*plan, strict=True), strict=True):
        if split in files:
            _interleave(folder / files[split], spools, stretches)
        for source, spool, tokens in zip(sources, spools, stretches, strict=True):
            first, last = np.searchsorted(spool.ends(), [tokens.start, tokens.stop - 1], "right")
            source[f"{split}_tokens"] = len(tokens)
            source[f"{split}_documents"] = int(last - first + 1) if tokens else 0
    return {
        "sources": sources,
        "train_tokens": sum(len(train) for train, _ in plan),
        "val_tokens": sum(len(val) for _, val in plan),
    }


def _repeated_documents(spools: list[Spool], plan: list[tuple[range, range]]) -> int:
    """Counts validation documents that also occur in training, judging by their length and their first tokens."""

    def hashes(spool: Spool, tokens: range) -> Iterator[int]:
        ends = np.asarray(spool.ends())
        first, last = np.searchsorted(ends, [tokens.start, tokens.stop], "right")
        with spool.ids_path.open("rb") as file:
            for start, end in pairwise(map(int, chain([tokens.start], ends[first:last]))):
                file.seek(start * spool.dtype.itemsize)
                head = file.read(min(end - start, RUN_TOKENS) * spool.dtype.itemsize)
                yield hash((end - start, head))

    val_hashes: Counter[int] = Counter()
    for spool, (_, val) in zip(spools, plan, strict=True):
        val_hashes.update(hashes(spool, val))
    repeats = 0
    for spool, (train, _) in zip(spools, plan, strict=True):
        repeats += sum(val_hashes.pop(fingerprint, 0) for fingerprint in hashes(spool, train))
    return repeats


def _interleave(path: Path, spools: list[Spool], stretches: tuple[range, ...]) -> None:
    """Writes the sources' tokens in alternating runs, so that any long part of the file has the whole file's mix."""
    length = min(RUN_TOKENS, sum(map(len, stretches)) // 1024 + 1)

    def turns(i: int) -> Iterator[tuple[float, int, int, int]]:
        for run in runs(spools[i], stretches[i], length):
            progress = (run.start - stretches[i].start) / len(stretches[i])
            yield progress, i, run.start, run.stop

    width = spools[0].dtype.itemsize
    with path.open("wb") as target, ExitStack() as stack:
        files = [stack.enter_context(spool.ids_path.open("rb")) for spool in spools]
        for _, i, start, stop in heapq.merge(*map(turns, range(len(spools)))):
            files[i].seek(start * width)
            for at in range(start, stop, COPY_TOKENS):
                target.write(files[i].read(min(COPY_TOKENS, stop - at) * width))
