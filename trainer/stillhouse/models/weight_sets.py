"""The sets of files that a model's weights come in. A repository may have several, and we use one."""

from dataclasses import dataclass
from pathlib import Path

from typing_extensions import TypedDict

from stillhouse.files import storage

FORMATS = (("model", "safetensors"), ("pytorch_model", "bin"))
VARIANTS = ("fp16", "bf16")  # diffusers' repositories have the same weights again under such names


class Index(TypedDict):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class WeightSet:
    stem: str
    suffix: str
    variant: str | None

    @property
    def single(self) -> str:
        return ".".join(filter(None, (self.stem, self.variant, self.suffix)))

    @property
    def index(self) -> str:
        """It lists the shards, where there is no single file."""
        return ".".join(filter(None, (self.stem, self.suffix, "index", self.variant, "json")))

    def files(self, folder: Path) -> list[Path]:
        """Nothing unless they are all there."""
        files = [file for file in sorted(folder.glob(f"{self.stem}*.{self.suffix}")) if _variant(file) == self.variant]
        files = [file for file in files if file.name.count(".") == 1] or files  # not others, such as model.8bit
        is_sharded = files and "-of-" in files[0].name  # as in model-00001-of-00004.safetensors
        expected = int(files[0].name.rpartition("-of-")[2].partition(".")[0]) if is_sharded else len(files)
        return files if len(files) == expected else []

    def entry(self, folder: Path) -> Path | None:
        """The file that transformers would open."""
        return next((folder / name for name in (self.single, self.index) if (folder / name).is_file()), None)


SETS = [WeightSet(stem, suffix, variant) for stem, suffix in FORMATS for variant in (None, *VARIANTS)]


def _variant(file: Path) -> str | None:
    return next((variant for variant in VARIANTS if f".{variant}" in file.name), None)


def whole_set(folder: Path) -> WeightSet | None:
    """The first that is complete."""
    return next((candidate for candidate in SETS if candidate.files(folder)), None)


def weight_files(folder: Path) -> list[Path]:
    found = whole_set(folder)
    return found.files(folder) if found else []


def variant_in(folder: Path) -> str | None:
    found = whole_set(folder)
    return found.variant if found else None


def listed_by(entry: Path) -> list[Path]:
    """An index's shards, or else the file itself."""
    if entry.suffix != ".json":
        return [entry]
    shards = storage.read_json(entry, Index)["weight_map"].values()
    return sorted({entry.with_name(Path(shard).name) for shard in shards})


def files_to_load(folder: Path, named: str | None) -> list[Path]:
    """`named` is the file or the index that the model's config may ask for."""
    found = whole_set(folder)
    entry = folder / Path(named).name if named else found and found.entry(folder)
    return listed_by(entry) if entry else weight_files(folder)


def has_some_weights(folder: Path) -> bool:
    """Also a part of a set, or a download that is under way."""
    return any(file.suffix != ".json" for stem, suffix in FORMATS for file in folder.glob(f"{stem}*.{suffix}*"))
