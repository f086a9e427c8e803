"""`data.validation`: sources that are scored whole, and kept out of training."""

from collections.abc import Iterator
from pathlib import Path

from stillhouse.corpus.readers.files import is_available, is_streamed
from stillhouse.corpus.readers.records import Record
from stillhouse.errors import UserError
from stillhouse.recipe.data import Data
from stillhouse.recipe.roles import CHATS, PROMPTS, key

# A long document is read in pieces, so documents are compared by their beginnings, which the first piece holds.
COMPARED_CHARACTERS = 2**13


class HeldOut(Data):
    """Settings under which every example of the sources is kept, with all of its targets."""

    whole: bool = key(False, "", shapes=(PROMPTS, CHATS), unstated=False)


def held_out(data: Data) -> HeldOut:
    """The settings that read all of `data.validation` as if it were the sources."""
    settings = {name: getattr(data, name) for name in Data.model_fields}
    settings |= {"sources": data.validation, "validation": [], "negatives": [], "probes": {}}
    settings |= {"bundled_prompts": False, "vary_padding": False, "comfyui": False}
    settings |= {"val_size": 0, "val_tokens": 0, "train_tokens": None, "limit": None}
    return HeldOut(**settings, whole=True)


def refuse_ignored_splits(data: Data) -> None:
    for source in data.sources:
        if source.split not in (None, "train") and is_available(source) and not is_streamed(source):
            raise UserError(
                f"{source.path} is a local {'file' if Path(source.path).is_file() else 'pattern'}, which has no "
                f"`split: {source.split}`, and all of it would be trained on. "
                "To validate on it, move it from data.sources to data.validation. To train on it, remove `split`"
            )


def beginning(text: str) -> int:
    return hash(text.lstrip()[:COMPARED_CHARACTERS].rstrip())


def documents(pieces: Iterator[tuple[Record, str]]) -> Iterator[tuple[Record, str, int]]:
    """Each piece of text, with a hash of its document's beginning."""
    start = 0
    for record, text in pieces:
        if not record.before:
            start = beginning(text)
        yield record, text, start
