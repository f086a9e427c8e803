"""A pipeline's text parts: finding them, on this disk or on the hub, and choosing the encoder to replace."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stillhouse.errors import UserError, first_line
from stillhouse.files import storage
from stillhouse.models import fingerprints, hub, loading
from stillhouse.models.public_names import without_origin
from stillhouse.recipe.teacher import Teacher

if TYPE_CHECKING:
    from transformers import PreTrainedModel

INDEX = "model_index.json"


@dataclass(frozen=True)
class Parts:
    name: str  # as the recipe has it
    root: Path

    @property
    def index(self) -> dict[str, Any]:
        return storage.read_json(self.root / INDEX, dict[str, Any])

    @property
    def classes(self) -> dict[str, tuple[str, str]]:
        """Each part's library and class."""
        listed = {name: value for name, value in self.index.items() if isinstance(value, list) and len(value) == 2}
        parts = {
            name: (a, str(b)) for name, (a, b) in listed.items() if isinstance(a, str) and not name.startswith("_")
        }
        if wrong := [name for name in parts if not name.isidentifier()]:
            raise UserError(f"{self.root / INDEX}: {wrong[0]!r} cannot be the name of a part's folder")
        return parts

    @property
    def tokenizers(self) -> list[str]:
        """Multimodal encoders have a processor in place of a tokenizer."""
        return [name for name in self.classes if "tokenizer" in name or name in ("processor", "text_processor")]

    @property
    def listed_encoders(self) -> list[str]:
        return [name for name in self.classes if "text_encoder" in name]

    @property
    def encoders(self) -> list[str]:
        return [name for name in self.listed_encoders if (self.root / name / "config.json").is_file()]

    def class_of(self, part: str) -> Any:
        library, name = self.classes[part]
        transformers = import_module("transformers")
        # Older pipelines name a tokenizer class that has since lost its suffix.
        found = getattr(transformers, name, None) or getattr(transformers, name.removesuffix("Fast"), None)
        kinds = (transformers.PreTrainedModel, transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin)
        is_a_part = isinstance(found, type) and (issubclass(found, kinds) or name in ("AutoTokenizer", "AutoProcessor"))
        lacks_its_library = getattr(type(found), "is_dummy", False)  # it names that library when it is used
        if library.partition(".")[0] != "transformers" or not (is_a_part or lacks_its_library):
            raise UserError(f"{self.name}: its {part} is {library}.{name}, and we can run only those of transformers")
        return found

    def require_known_libraries(self) -> None:
        """Before all of it is loaded: diffusers imports whatever library the index names."""
        from diffusers import pipelines

        for part, (library, name) in self.classes.items():
            is_of_diffusers = library == "diffusers" or (library.isidentifier() and hasattr(pipelines, library))
            if not (is_of_diffusers or library == "transformers"):
                raise UserError(f"{self.name}: its {part} is {library}.{name}, which is code that we do not run")

    def copy_text_parts(self, folder: Path) -> None:
        """All that it takes to ask the pipeline how it encodes a prompt. There are no weights among them."""
        configs = [self.root / INDEX, *(self.root / part / "config.json" for part in self.classes)]
        patterns = [pattern for pattern in hub.SMALL_FILES if pattern != "*.py"]
        of_tokenizers = [file for part in self.tokenizers for p in patterns for file in (self.root / part).rglob(p)]
        for file in filter(Path.is_file, dict.fromkeys([*configs, *of_tokenizers])):
            copy = folder / file.relative_to(self.root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if file.name == INDEX or file.name.endswith("config.json"):
                copy.write_bytes(storage.json_bytes(without_origin(storage.read_json(file, dict[str, Any]))))
            else:
                shutil.copyfile(file, copy)

    def model(self, teacher: Teacher) -> Teacher:
        """The recipe's teacher as a plain model in a subfolder."""
        if not self.encoders:
            raise UserError(f"{self.name} has no text encoder with a config.json")
        if teacher.component and teacher.component not in self.encoders:
            raise UserError(
                f"teacher.component: {self.name} has no {teacher.component}; it has {', '.join(self.encoders)}"
            )
        component = teacher.component or max(self.encoders, key=self.parameters)
        return teacher.model_copy(update={"name": self.name, "subfolder": component})

    def parameters(self, encoder: str) -> int:
        config = (self.root / encoder / "config.json").resolve()
        return _count_parameters(self.class_of(encoder), self.root / encoder, storage.digest(config))

    def fingerprint(self) -> str:
        """Of all that turns a prompt into ids, apart from the code of diffusers."""
        settings = {name: value for name, value in self.index.items() if not isinstance(value, list)}
        settings = {name: value for name, value in settings.items() if name == "_class_name" or name[0] != "_"}
        tokenizers = [fingerprints.of_tokenizer(self.root / name, True) for name in self.tokenizers]
        return storage.fingerprint([settings, tokenizers])


@cache
def _count_parameters(kind: type[PreTrainedModel], folder: Path, _config_digest: str) -> int:
    import torch

    try:
        with torch.device("meta"):
            return kind(loading.load_config(folder, Teacher(name=str(folder)))).num_parameters()
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{folder} does not describe a {kind.__name__}: {first_line(error)}") from None


def local_parts(teacher: Teacher) -> Parts | None:
    """None unless all of the small files are on this disk."""
    root = hub.on_disk(teacher.pipeline, teacher.revision) if teacher.pipeline else None
    if not (root and teacher.pipeline and (root / INDEX).is_file()):
        return None
    parts = Parts(teacher.pipeline, root)
    return parts if parts.encoders and all((root / name).is_dir() for name in parts.tokenizers) else None


def fetch_parts(teacher: Teacher) -> Parts:
    """Downloads the tokenizers and the encoders' configs, and no weights."""
    name = teacher.pipeline
    assert name
    root = hub.on_disk(name, teacher.revision)
    if not (root and (root / INDEX).is_file()):
        root = hub.download_quietly(name, teacher.revision, [INDEX])
    if not (root / INDEX).is_file():
        raise UserError(f"teacher.pipeline: {name} has no {INDEX}; for a plain model, use teacher.name")
    parts = Parts(name, root)
    wanted = [f"{part}/{pattern}" for part in parts.tokenizers for pattern in hub.SMALL_FILES if pattern != "*.py"]
    wanted += [f"{part}/config.json" for part in parts.listed_encoders]
    hub.complete(name, teacher.revision, tuple(wanted))
    return parts


def teacher_model(teacher: Teacher) -> Teacher:
    """The teacher as a plain model, whether the recipe names one or a pipeline."""
    return fetch_parts(teacher).model(teacher) if teacher.pipeline else teacher
