"""Streaming a data set through `datasets`, across dropped connections."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse import console
from stillhouse.corpus.readers.formats import from_arrow
from stillhouse.errors import Failure, UserError, first_line
from stillhouse.recipe.source import Source

if TYPE_CHECKING:
    from datasets import IterableDataset

RETRY_SECONDS = (1, 5, 15, 60, 180)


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
            source.path, name, split=source.split or "train", revision=source.revision, streaming=True
        )
    except Exception as error:
        if local:
            what = "not a data set that `datasets` reads"
        else:
            what = "neither a local path nor a hub data set that we can reach"
        raise UserError(f"{source.path} is {what}: {first_line(error)}") from None
