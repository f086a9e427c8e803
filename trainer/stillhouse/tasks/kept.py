"""The small inputs of a run, which each checkpoint keeps so that an export needs neither sources nor teacher."""

import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stillhouse import storage
from stillhouse.corpus import windows
from stillhouse.engine.checkpoints import KEPT, Checkpoint
from stillhouse.errors import UserError
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe import Recipe

VOCAB_MAP, GENERATION_CONFIG = "vocab_map.json", "generation_config.json"


@dataclass(frozen=True)
class Kept:
    tokenizer: Any  # as the run set it up, or None for token files that came without one
    tokenizer_mark: str | None  # the fingerprint under which its tokens are stored
    vocabulary: int  # the rows of the model's embedding
    targets: dict[str, Any] = field(default_factory=dict)  # what the adapter needs of the cache's meta.json
    files: dict[str, Path] = field(default_factory=dict)  # further files, by the name that they are kept under

    def contents(self) -> dict[str, bytes]:
        """The files of a checkpoint's folder for them."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if self.tokenizer:
                self.tokenizer.save_pretrained(folder / "tokenizer")
            for name, file in self.files.items():
                shutil.copyfile(file, folder / name)
            facts = {"tokenizer_mark": self.tokenizer_mark, "vocabulary": self.vocabulary, "targets": self.targets}
            storage.write_json(folder / "kept.json", facts)
            return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def read_kept(checkpoint: Checkpoint, recipe: Recipe) -> Kept | None:
    """None for a checkpoint of release 0.1.0, whose inputs are looked up again."""
    folder = checkpoint.folder / KEPT
    if not folder.is_dir():
        return _recover_bpe(checkpoint, recipe) if recipe.model.bpe_size else None
    tokenizer = None
    if (folder / "tokenizer").is_dir():
        trusted = recipe.model.trust_remote_code or recipe.teacher.trust_remote_code
        tokenizer = load_tokenizer(folder / "tokenizer", trust_remote_code=trusted)
    files = {name: folder / name for name in (VOCAB_MAP, GENERATION_CONFIG) if (folder / name).is_file()}
    return Kept(tokenizer, files=files, **storage.read_json(folder / "kept.json"))


def _recover_bpe(checkpoint: Checkpoint, recipe: Recipe) -> Kept | None:
    """The tokenizer that a run trained is still beside its token files, if those are in the cache."""
    data = Recipe.model_validate(checkpoint.info["recipe"]).data
    for folder in sorted(Path(recipe.cache_dir).glob("text-*")):
        try:
            corpus = windows.open_token_files(folder, data, None)
        except (UserError, OSError):
            continue
        if corpus.fingerprint == checkpoint.info["fingerprints"]["data"]:
            tokenizer = load_tokenizer(folder / "tokenizer")
            return Kept(tokenizer, windows.read_meta(folder)["tokenizer"], len(tokenizer))
    return None


def require_same_bpe(checkpoint: Checkpoint, data_fingerprint: str) -> None:
    """For a run whose tokenizer had to be trained again. Only the same text gives the same one."""
    if data_fingerprint != checkpoint.info["fingerprints"]["data"]:
        raise UserError(
            f"{checkpoint.folder} did not keep its tokenizer, and the text that it was trained on has changed; "
            "put that text back, or the run's text-… folder into cache_dir"
        )
