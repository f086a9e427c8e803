"""`prepare` for pretraining: sources to train.bin and val.bin."""

import heapq
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse import console, storage
from stillhouse.corpus.readers.files import is_streamed
from stillhouse.corpus.readers.records import Reader
from stillhouse.corpus.text.documents import DocumentEncoder
from stillhouse.corpus.text.mixing import Mixer, runs
from stillhouse.corpus.text.spool import Spool
from stillhouse.errors import UserError
from stillhouse.recipe import roles
from stillhouse.recipe.schema import Data

VERSION = 1
RUN_TOKENS = 2**12  # sources take turns in runs of whole documents about this long
COPY_TOKENS = 2**20


def id_type(vocabulary: int) -> str:
    return "<u2" if vocabulary <= 2**16 else "<u4"


def prepare_token_files(cache_dir: Path, reader: Reader, data: Data, tokenizer: Any, tokenizer_mark: str) -> Path:
    if not data.train_tokens and any(is_streamed(source) and not Path(source.path).exists() for source in data.sources):
        raise UserError("a hub data set is streamed and may be endless; set data.train_tokens")
    identity = roles.cache_settings(data, roles.TOKEN_FILES)
    identity |= {
        "sources": reader.fingerprint(),
        "weights": [s.weight for s in data.sources],
        "tokenizer": tokenizer_mark,
    }
    mark = storage.fingerprint([VERSION, identity])
    folder = cache_dir / f"text-{mark}"
    spool_folder = cache_dir / f".text-{mark}.spool"
    with storage.build_once(folder) as missing:
        if missing:
            spool_folder.mkdir(exist_ok=True)
            with storage.atomic(folder, folder=True) as draft:
                meta = _write(draft, spool_folder, reader, data, tokenizer)
                reader.require_unchanged()
                tokenizer.save_pretrained(draft / "tokenizer")
                meta |= {"tokenizer": tokenizer_mark, "vocab_size": len(tokenizer), "dtype": id_type(len(tokenizer))}
                storage.write_json(
                    draft / "meta.json", {"version": VERSION, "fingerprint": mark, **meta, "identity": identity}
                )
                storage.seal(draft)
        if spool_folder.exists():
            with storage.lock(spool_folder):
                storage.remove_private(spool_folder)
    return folder


def _write(folder: Path, spool_folder: Path, reader: Reader, data: Data, tokenizer: Any) -> dict[str, Any]:
    encoder, dtype = DocumentEncoder(tokenizer), id_type(len(tokenizer))
    with ExitStack() as stack:
        spools = [
            stack.enter_context(closing(Spool(spool_folder, reader, i, encoder, dtype, len(tokenizer))))
            for i in range(len(data.sources))
        ]
        budget = data.train_tokens and data.train_tokens + (data.val_tokens or 0)
        update = stack.enter_context(console.progress("tokenising", budget, sum(spool.tokens for spool in spools)))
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

    sources: list[dict[str, Any]] = [
        {"path": source.path, "ran_out": i in mixer.ran_out} for i, source in enumerate(data.sources)
    ]
    for split, stretches in zip(("train", "val"), zip(*plan, strict=True), strict=True):
        _interleave(folder / f"{split}.bin", spools, stretches)
        for source, spool, tokens in zip(sources, spools, stretches, strict=True):
            first, last = np.searchsorted(spool.ends(), [tokens.start, tokens.stop - 1], "right")
            source |= {f"{split}_tokens": len(tokens), f"{split}_documents": int(last - first + 1) if tokens else 0}
    return {
        "sources": sources,
        **{name: sum(source[name] for source in sources) for name in ("train_tokens", "val_tokens")},
    }


def _repeated_documents(spools: list[Spool], plan: list[tuple[range, range]]) -> int:
    def hashes(spool: Spool, tokens: range) -> Iterator[int]:
        ends = np.asarray(spool.ends())
        first, last = np.searchsorted(ends, [tokens.start, tokens.stop], "right")
        with spool.ids_path.open("rb") as file:
            for start, end in pairwise(map(int, chain([tokens.start], ends[first:last]))):
                file.seek(start * spool.dtype.itemsize)
                yield hash((end - start, file.read(min(end - start, RUN_TOKENS) * spool.dtype.itemsize)))

    held = Counter(mark for spool, (_, val) in zip(spools, plan, strict=True) for mark in hashes(spool, val))
    return sum(
        held.pop(mark, 0) for spool, (train, _) in zip(spools, plan, strict=True) for mark in hashes(spool, train)
    )


def _interleave(path: Path, spools: list[Spool], stretches: tuple[range, ...]) -> None:
    """Writes the stretches side by side, so that any long part of the file has the whole file's mix."""
    length = min(RUN_TOKENS, sum(map(len, stretches)) // 1024 + 1)

    def turns(i: int) -> Iterator[tuple[float, int, int, int]]:
        for run in runs(spools[i], stretches[i], length):
            yield (run.start - stretches[i].start) / len(stretches[i]), i, run.start, run.stop

    width = spools[0].dtype.itemsize
    with path.open("wb") as target, ExitStack() as stack:
        files = [stack.enter_context(spool.ids_path.open("rb")) for spool in spools]
        for _, i, start, stop in heapq.merge(*map(turns, range(len(spools)))):
            files[i].seek(start * width)
            for at in range(start, stop, COPY_TOKENS):
                target.write(files[i].read(min(COPY_TOKENS, stop - at) * width))
