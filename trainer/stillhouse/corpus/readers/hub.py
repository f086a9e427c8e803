"""Streaming a data set through `datasets`, across dropped connections."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse import console
from stillhouse.corpus.readers.files import is_on_the_hub
from stillhouse.corpus.readers.formats import from_arrow
from stillhouse.errors import Failure, UserError, first_line
from stillhouse.files import disks, storage
from stillhouse.recipe.data import Data
from stillhouse.recipe.section import Commit
from stillhouse.recipe.source import Source

if TYPE_CHECKING:
    from datasets import IterableDataset

RETRY_SECONDS = (1, 5, 15, 60, 180)
WAIT_SECONDS = 10


def with_commits(data: Data, cache_dir: Path) -> Data:
    """Each hub data set with the commit that its revision stands for, unless it has been given one, or none."""

    def pinned(source: Source) -> Source:
        is_open = is_on_the_hub(source) and "commit" not in source.model_fields_set
        return source.model_copy(update={"commit": _commit(source, cache_dir)}) if is_open else source

    return data.model_copy(update={key: list(map(pinned, getattr(data, key))) for key in ("sources", "validation")})


def _commit(source: Source, cache_dir: Path) -> str | None:
    """If the hub does not answer, it is the one that it gave last, so that what was stored then is found."""
    from huggingface_hub import HfApi

    note = cache_dir / storage.NOTES / f"commit-{storage.fingerprint([source.path, source.revision])}.json"
    known = commit = None
    with suppress(OSError, UserError):
        known = storage.read_json(note, Commit)
    with suppress(Exception):  # the HTTP client underneath raises its own exception types
        commit = HfApi().dataset_info(source.path, revision=source.revision, timeout=WAIT_SECONDS).sha
    if commit and commit != known:
        with suppress(OSError, Failure), disks.lock(note):
            storage.write_json(note, commit)
    return commit or known


def stream_rows(source: Source) -> Iterator[tuple[int, object]]:
    """Yields (row number, record). After a failure the stream restarts, and skips the rows already delivered."""
    delivered, failures = 0, 0
    dataset = _open(source)
    while True:
        try:
            for row in islice(dataset, delivered, None):
                delivered, failures = delivered + 1, 0
                yield delivered, from_arrow(row)
            return
        except Exception as error:  # each HTTP and file-system library underneath has errors of its own
            if failures == len(RETRY_SECONDS) or isinstance(error, ValueError | TypeError):
                raise Failure(
                    f"{source.path}: reading failed after row {delivered}: {first_line(error)}. Rerun to continue"
                ) from None
            console.warn(f"{source.path}: {first_line(error)}; trying again in {RETRY_SECONDS[failures]} s")
            time.sleep(RETRY_SECONDS[failures])
            failures += 1


def _open(source: Source) -> IterableDataset:
    import datasets

    datasets.disable_progress_bars()
    local = Path(source.path).is_dir()
    name = None if local and not Path(source.path, "README.md").exists() else source.name
    try:
        return datasets.load_dataset(
            source.path, name, split=source.split or "train", revision=source.commit or source.revision, streaming=True
        )
    except Exception as error:
        if local:
            what = "not a data set that `datasets` reads"
        else:
            what = "neither a local path nor a hub data set that we can reach"
        raise UserError(f"{source.path} is {what}: {first_line(error)}") from None
