"""Telling what Stillhouse wrote from the user's data, when a source is a folder or a pattern."""

import re
from functools import cache
from pathlib import Path

from stillhouse.files import storage

IN_A_RUN = re.compile(
    r"checkpoints|wandb|model(-step-\d+)?(-[bf][fp]16)?|superseded(-\d+)?"
    r"|(metrics|log|summary|curves|eval-step-[\w-]+)(\.yours[-\d]*)?\.(csv|jsonl|json|png)"
)


def without_ours(files: list[Path], top: Path) -> list[Path]:
    """Leaves out the files of any cache, run or export below `top`, which is the folder that the user named."""

    @cache
    def is_ours(path: Path) -> bool:
        if path == top or path == path.parent:
            return False
        if IN_A_RUN.fullmatch(path.name) and _is_a_run(path.parent):
            return True
        return is_ours(path.parent) or (path.is_dir() and _is_our_folder(path))

    return [file for file in files if not is_ours(file)]


def _is_a_run(folder: Path) -> bool:
    signs = (f"{storage.NOTES}/recipe.yaml.sha256", ".locks/run", "checkpoints/step-*/run.json")
    return any(any(folder.glob(sign)) for sign in signs)


def _is_our_folder(folder: Path) -> bool:
    is_stage = bool(storage.STAGE.fullmatch(folder.name))
    is_export = (folder / storage.NOTES / storage.MANIFEST).is_file()
    is_cache = (folder / "receipts").is_dir() and (folder / "plan.json").is_file()
    is_pt_cache = (folder / "shard_00000.pt").is_file()
    is_checkpoint = (folder / "tensors_0.safetensors").is_file()
    return is_stage or is_export or is_cache or is_pt_cache or is_checkpoint
