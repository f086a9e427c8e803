"""What a teacher's cache of format 1 or 2 may not say of itself, and what follows from that."""

from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.migrations.first_caches import mixed_lengths
from stillhouse.migrations.records import is_read_as_today


def must_be_made_again(folder: Path, meta: dict[str, Any], has_answers: bool) -> bool:
    """For a new run. Its targets may still be reused."""
    lacks_stop_tokens = has_answers and "generation" not in meta["inputs"]
    is_stale = not is_read_as_today(meta) or mixed_lengths(meta)
    return lacks_stop_tokens or is_stale or _may_hold_removed_examples(meta, folder)


def can_verify(meta: dict[str, Any], key: str, here: set[str]) -> bool:
    """Whether it can verify this input. It may have no fingerprint of each source, and no name for its tokenizer.

    `here` names the inputs that are on this disk.
    """
    whole = key.partition(".")[0]
    is_one_of_some = whole in ("sources", "validation") and key in here and whole not in here
    is_an_absent_tokenizer = key == "tokenizer" and key not in here
    return records_all_of_its_teacher(meta) or not (is_one_of_some or is_an_absent_tokenizer)


def records_all_of_its_teacher(meta: dict[str, Any]) -> bool:
    """Whether a cache says which adapter and which code of its own the teacher had."""
    return "additions" in meta["inputs"]


def _may_hold_removed_examples(meta: dict[str, Any], folder: Path) -> bool:
    """A cache that does not record all of its teacher was grown by linking every useful shard whole."""
    if records_all_of_its_teacher(meta) or not meta["reused"]:
        return False
    if "files" not in meta or not (folder / "index.npy").is_file():
        return True
    used = np.unique(np.load(folder / "index.npy")[["shard", "row"]])
    return len(used) < sum(file["examples"] for file in meta["files"])
