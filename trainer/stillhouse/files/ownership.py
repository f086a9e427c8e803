"""The one place that removes and overwrites. It does so only to what it can show that we wrote, unchanged.

The proof is a checksum: in the manifest of a folder, or in a note beside a lone file.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from stillhouse import console
from stillhouse.errors import UserError
from stillhouse.files import disks, storage

EXPORT_MANIFEST = f"{storage.NOTES}/{storage.MANIFEST}"
CARD = "README.md"
IN_EVERY_EXPORT = re.compile(
    r"(\w+/)?((generation_|tokenizer_)?config\.json|tokenizer\.json|(model|adapter)[\w-]*\.safetensors)"
)


def _note(path: Path) -> Path:
    return path.parent / storage.NOTES / f"{path.name}.sha256"


def is_theirs(path: Path) -> bool:
    """Whether something is at `path` that we did not write, or that has changed since."""
    if not os.path.lexists(path):
        return False
    if path.is_symlink() or not path.is_file() or not _note(path).is_file():
        return True
    noted = _note(path).read_bytes().decode(errors="replace").split()
    return not any(storage.is_intact(path, sha256, thorough=True) for sha256 in noted)


def refuse(path: Path, way_out: str) -> UserError:
    return UserError(f"{path} is not as Stillhouse wrote it, so it will not be replaced; {way_out}")


def keep_aside(path: Path) -> Path:
    """Frees a name that we need, and returns where its file went."""
    aside = storage.set_aside(path, path.with_stem(f"{path.stem}.yours"))
    console.warn(f"{path} is not as Stillhouse wrote it, so it is now {aside}")
    return aside


@contextmanager
def rewriting(path: Path, if_theirs: Literal["leave", "move"]) -> Iterator[Path]:
    """Yields a draft that replaces our file at `path`. Any other file is left in place of the draft, or moved aside."""
    with storage.drafting(path) as draft:
        yield draft
        if is_theirs(path) and if_theirs == "leave":
            console.warn(f"{path} is not as Stillhouse wrote it, so it was left as it is")
            return
        if is_theirs(path):
            keep_aside(path)
        # Both versions are noted, so that a kill on either side of the rename leaves a file that is ours.
        with storage.atomic(_note(path)) as note:
            note.write_text(" ".join(storage.read_digest(file) for file in (draft, path) if file.exists()))
        disks.sync(draft)
        disks.move(draft, path)
        disks.sync(path.parent)


def rewrite_json(path: Path, value: Any) -> None:
    with rewriting(path, if_theirs="move") as draft:
        draft.write_bytes(storage.json_bytes(value))


def remove(path: Path) -> None:
    """Frees the name of one of our files."""
    if is_theirs(path):
        keep_aside(path)
    else:
        disks.delete(path)


def _listed(manifest: Path) -> dict[str, Any]:
    """A manifest's files, by their names in its folder."""
    return storage.read_manifest(manifest) or {}


def _is_unchanged(path: Path, entry: dict[str, Any]) -> bool:
    """An entry that is `adopted` was made of a file as it was found, so it proves nothing."""
    return not (path.is_symlink() or entry.get("adopted")) and storage.is_intact(path, entry["sha256"])


def discard(folder: Path) -> bool:
    """Deletes a sealed folder, unless it holds anything else. A kill leaves no half of it under its name."""
    manifest = folder / storage.MANIFEST
    listed = _listed(manifest)
    if folder.is_symlink() or not listed:
        return False
    for path in folder.rglob("*"):
        if path != manifest and (path.is_symlink() or not path.is_dir()):
            entry = listed.get(path.relative_to(folder).as_posix())
            if not (entry and _is_unchanged(path, entry)):
                return False
    doomed = storage.temporary(folder.with_name(f"{folder.name}.old"))
    storage.remove_private(doomed)
    disks.move(folder, doomed)
    storage.remove_private(doomed)
    return True


class Export:
    """An exported model's folder, in which users also keep files of their own, such as a .gguf or an edited card."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, folder / EXPORT_MANIFEST

    def ours(self) -> list[str]:
        listed = _listed(self.manifest)
        return [name for name, entry in listed.items() if _is_unchanged(self.folder / name, entry)]

    def in_the_way(self) -> list[Path]:
        """What is not ours, and has a name that an export uses. An edited model card is not in the way: it stays."""
        if not self.folder.is_dir():
            return [self.folder] if os.path.lexists(self.folder) else []
        ours, listed = self.ours(), _listed(self.manifest)
        names = (path.relative_to(self.folder).as_posix() for path in sorted(self.folder.rglob("*")))
        wanted = (name for name in names if name in listed or IN_EVERY_EXPORT.fullmatch(name))
        return [self.folder / name for name in wanted if name not in ours and Path(name).name != CARD]

    def require_room(self, way_out: str) -> None:
        if found := self.in_the_way():
            raise refuse(found[0], way_out)

    def is_whole(self) -> bool:
        """Whether no file that the model needs is gone."""
        listed = _listed(self.manifest)
        return bool(listed) and all((self.folder / name).exists() for name in listed if Path(name).name != CARD)

    @contextmanager
    def replacing(self, way_out: str) -> Iterator[Path]:
        """Yields an empty folder whose files then take the place of ours."""
        target = self.folder.resolve()  # it may be a link to another disk
        with storage.drafting(target, folder=True) as draft:
            yield draft
            storage.seal(draft, EXPORT_MANIFEST)
            if storage.is_free(target):
                storage.commit(draft, target)
            else:
                self._swap_in(draft, way_out)

    def _swap_in(self, draft: Path, way_out: str) -> None:
        """The old files go before the new ones come, so that a kill leaves files missing, and never a mix."""
        ours, new = self.ours(), _listed(draft / EXPORT_MANIFEST)
        taken = [name for name in new if name not in ours and os.path.lexists(self.folder / name)]
        differing = [name for name in taken if not _is_unchanged(self.folder / name, new[name])]
        if blocking := [name for name in differing if Path(name).name != CARD]:
            raise refuse(self.folder / blocking[0], way_out)
        storage.sync_all(draft)
        for name in ours:
            disks.delete(self.folder / name)
            if Path(name).parent.name:
                storage.remove_if_empty((self.folder / name).parent)
        for name in (EXPORT_MANIFEST, *new):
            if name in differing:
                console.say(f"Kept your {self.folder / name}")
            else:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                disks.move(draft / name, self.folder / name)
        disks.sync(self.folder)

    def move_to(self, folder: Path) -> None:
        """Moves our files there. The user's stay."""
        for name in (*self.ours(), EXPORT_MANIFEST):
            if (self.folder / name).exists():
                storage.set_aside(self.folder / name, folder / name)
                storage.remove_if_empty((self.folder / name).parent)


def cut_back(path: Path, size: int) -> None:
    """Drops the end of a file that we append to. The caller has shown that end to be ours."""
    os.truncate(path, size)
