"""The configs, recipes and samples that ship with the package."""

import shutil
from pathlib import Path

from stillhouse.errors import UserError
from stillhouse.files import storage

_INSTALLED = Path(__file__).parents[1] / "bundled"
ROOT = _INSTALLED if _INSTALLED.is_dir() else Path(__file__).parents[3]
DEMO = ROOT / "launch/recipes/demo.yaml"
PATTERNS = ("accelerate_configs/*", "ds_configs/*", "data/*.*", "launch/recipes/*", "launch/sweep.yaml")


def copy_to(folder: Path) -> int:
    """Copies every bundled file and returns their number. It never overwrites an edited one."""
    pairs = [(file, folder / file.relative_to(ROOT)) for pattern in PATTERNS for file in sorted(ROOT.glob(pattern))]
    for source, copy in pairs:
        if copy.exists() and (copy.is_dir() or copy.read_bytes() != source.read_bytes()):
            raise UserError(f"{copy} exists and differs from ours; move it, or choose another folder")
    for source, copy in pairs:
        if not copy.exists():
            with storage.atomic(copy) as draft:
                shutil.copyfile(source, draft)
    return len(pairs)
