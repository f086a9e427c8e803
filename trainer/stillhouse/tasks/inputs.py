"""The small inputs of a task. Each checkpoint keeps them, so that an export needs neither sources nor teacher."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stillhouse import storage
from stillhouse.models.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

VOCAB_MAP, GENERATION_CONFIG = "vocab_map.json", "generation_config.json"
FACTS = "kept.json"


@dataclass(frozen=True)
class Inputs:
    tokenizer: PreTrainedTokenizerFast  # as the run set it up, or None for token files that came without one
    tokenizer_mark: str | None  # the fingerprint under which its tokens are stored
    vocabulary: int  # the rows of the embedding, for a model that starts from random weights
    targets: dict[str, Any] = field(default_factory=dict)  # what the task needs to know of the teacher's targets
    files: dict[str, Path] = field(default_factory=dict)  # further files, by the name that they are kept under

    @property
    def marked_tokenizer(self) -> tuple[PreTrainedTokenizerFast, str] | None:
        """What the tokens stage takes in place of the recipe's tokenizer."""
        return (self.tokenizer, self.tokenizer_mark) if self.tokenizer_mark else None

    def contents(self) -> dict[str, bytes]:
        """The files of the folder that `read` opens."""
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if self.tokenizer:
                self.tokenizer.save_pretrained(folder / "tokenizer")
            for name, file in self.files.items():
                shutil.copyfile(file, folder / name)
            facts = {"tokenizer_mark": self.tokenizer_mark, "vocabulary": self.vocabulary, "targets": self.targets}
            storage.write_json(folder / FACTS, facts)
            return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    @classmethod
    def read(cls, folder: Path, trust_remote_code: bool) -> Inputs:
        place = folder / "tokenizer"
        tokenizer = load_tokenizer(place, trust_remote_code=trust_remote_code) if place.is_dir() else None
        files = {file.name: file for file in folder.iterdir() if file.is_file() and file.name != FACTS}
        return cls(tokenizer, files=files, **storage.read_json(folder / FACTS))
