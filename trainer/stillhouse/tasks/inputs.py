"""The small inputs of a task. Each checkpoint keeps them, so that an export needs neither sources nor teacher."""

from __future__ import annotations

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, Field
from tokenizers import Tokenizer
from typing_extensions import TypedDict

from stillhouse.errors import UserError, first_line
from stillhouse.files import storage
from stillhouse.files.stored_json import LARGEST_SIZE, Fingerprint, Size
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe.section import Count, Precision

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

VOCAB_MAP, GENERATION_CONFIG = "vocab_map.json", "generation_config.json"
FACTS = "kept.json"
OTHER_TOKENIZER = "student_tokenizer"  # a key of `Inputs.targets`, for an encoder whose student has its own


def _require_a_tokenizer(text: str) -> str:
    try:
        Tokenizer.from_str(text)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(first_line(error)) from None
    return text


class OtherTokenizer(TypedDict):
    json: Annotated[str, AfterValidator(_require_a_tokenizer)]
    max_length: Count


class SavedTargets(TypedDict, total=False):
    width: Size
    vocabulary: Size
    tokens_per_target: Annotated[float, Field(ge=1, le=LARGEST_SIZE)]
    pipeline_precision: Precision
    student_tokenizer: OtherTokenizer | None


class Facts(TypedDict):
    tokenizer_mark: Fingerprint | None
    vocabulary: Annotated[Size, Field(gt=0)]
    targets: SavedTargets


@dataclass(frozen=True)
class Inputs:
    tokenizer: PreTrainedTokenizerFast  # as the run set it up, or None for token files that came without one
    tokenizer_fingerprint: str | None  # the fingerprint under which its tokens are stored
    vocabulary: int  # the rows of the embedding, for a model that starts from random weights
    targets: dict[str, Any] = field(default_factory=dict)  # what the task needs to know of the teacher's targets
    files: dict[str, Path] = field(default_factory=dict)  # further files, by the name that they are kept under

    @property
    def known_tokenizer(self) -> tuple[PreTrainedTokenizerFast, str] | None:
        """What the tokens stage takes in place of the recipe's tokenizer."""
        return (self.tokenizer, self.tokenizer_fingerprint) if self.tokenizer_fingerprint else None

    def write(self, folder: Path) -> None:
        if self.tokenizer:
            self.tokenizer.save_pretrained(folder / "tokenizer")
        for name, file in self.files.items():
            shutil.copyfile(file, folder / name)
        facts = {"tokenizer_mark": self.tokenizer_fingerprint, "vocabulary": self.vocabulary, "targets": self.targets}
        storage.write_json(folder / FACTS, facts)

    def contents(self) -> dict[str, bytes]:
        """The files of the folder that `read` opens."""
        with tempfile.TemporaryDirectory() as temporary:
            self.write(folder := Path(temporary))
            files = filter(Path.is_file, folder.rglob("*"))
            return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}

    @classmethod
    def read(cls, folder: Path, trust_remote_code: bool) -> Inputs:
        place, facts = folder / "tokenizer", storage.read_json(folder / FACTS, Facts)
        tokenizer = load_tokenizer(place, trust_remote_code=trust_remote_code) if place.is_dir() else None
        files = {file.name: file for file in folder.iterdir() if file.is_file() and file.name != FACTS}
        return cls(tokenizer, facts["tokenizer_mark"], facts["vocabulary"], facts["targets"], files)

    def as_saved(self, trust_remote_code: bool) -> dict[str, object]:
        """`compared` of the copy that a checkpoint would keep. Saving and loading may respell a tokenizer."""
        with tempfile.TemporaryDirectory() as temporary:
            self.write(Path(temporary))
            return Inputs.read(Path(temporary), trust_remote_code).compared()

    def compared(self) -> dict[str, object]:
        """What a resume must find unchanged, by the words that the user is told."""
        tokenizer, other = self.tokenizer, self.targets.get(OTHER_TOKENIZER)
        own = [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map] if tokenizer else None
        generation = self._json(GENERATION_CONFIG)
        return {
            "the student's tokenizer": [
                own,
                other and [Tokenizer.from_str(other["json"]).to_str(), other["max_length"]],
            ],
            "the student's chat template": tokenizer and tokenizer.chat_template,
            "model.vocab_map": self._json(VOCAB_MAP),
            "the student's generation settings": generation | {"transformers_version": None},
        }

    def _json(self, name: str) -> dict[str, Any]:
        with suppress(KeyError, UserError):  # it is absent, or transformers passes over it
            return storage.read_json(self.files[name], dict[str, Any])
        return {}
