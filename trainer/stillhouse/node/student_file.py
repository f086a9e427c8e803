"""A student as one safetensors file. It holds tensors and JSON, and no code."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

VERSION = 1
LARGEST_HEADER = 100_000_000  # as in safetensors
KEY = "stillhouse"  # in the file's metadata
WEIGHTS, EXTRAS = "stillhouse.weights.", "stillhouse.extras."
# ComfyUI's own loaders take a file that they do not know for a CLIP or a T5, and would encode with unset weights.
# With these names in the wrong shape, they stop instead.
TRIPWIRES = ("text_model.embeddings.token_embedding.weight", "shared.weight")


class Refusal(ValueError):
    """What the node cannot do rightly."""


@dataclass(frozen=True)
class StudentFile:
    config: dict[str, Any]  # the arguments of `StillhouseConfig`
    family: str  # the title of the one that it was trained for
    teacher: str  # its name, for messages
    check: dict[str, Any]  # a prompt's `text`, its `ids` without padding, and the `first` position that was learned
    weights: dict[str, Tensor]
    # `check`: the student's states for that prompt. `masked` and `padding`: the teacher's for ComfyUI's empty rows.
    # As bytes, where they are needed: `sentencepiece`, `teacher_tokenizer` and `student_tokenizer`.
    extras: dict[str, Tensor]

    def write(self, path: Path) -> None:
        """A tied weight is stored once."""
        firsts = {weight.data_ptr(): name for name, weight in reversed(self.weights.items())}
        stored_as = {name: firsts[weight.data_ptr()] for name, weight in self.weights.items()}
        tensors = {WEIGHTS + name: self.weights[name].contiguous() for name in firsts.values()}
        tensors |= {EXTRAS + name: extra.contiguous() for name, extra in self.extras.items()}
        tensors |= {name: torch.zeros(1, 1) for name in TRIPWIRES}
        facts = {"config": self.config, "family": self.family, "teacher": self.teacher, "check": self.check}
        save_file(tensors, path, {KEY: json.dumps({"version": VERSION, "facts": facts, "stored_as": stored_as})})

    @classmethod
    def read(cls, path: Path) -> "StudentFile":
        if not is_a_student(path):
            raise Refusal(f"{path.name} is not a student that `stillhouse export --comfyui` wrote")
        try:
            file = safe_open(path, "pt")
        except SafetensorError:
            raise Refusal(f"{path.name} is damaged; export it again, or copy it again") from None
        with file:
            header = json.loads(file.metadata()[KEY])
            if header["version"] > VERSION:
                raise Refusal(f"{path.name} is from a newer Stillhouse; export it again, which also updates this node")
            # They are copied, since Windows would not let an export replace a file that is mapped.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (it is no dict)
        weights = {name: tensors[WEIGHTS + first] for name, first in header["stored_as"].items()}
        extras = {name.removeprefix(EXTRAS): extra for name, extra in tensors.items() if name.startswith(EXTRAS)}
        return cls(**header["facts"], weights=weights, extras=extras)

    def text(self, extra: str) -> str:
        return self.extras[extra].numpy().tobytes().decode()


def as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def header_of(path: Path) -> dict[str, Any]:
    """Empty for any other kind of file. safetensors would map all of it, and an encoder may be larger than memory."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size)) if size <= LARGEST_HEADER else None
        return header if isinstance(header, dict) else {}
    return {}


def is_a_student(path: Path) -> bool:
    return KEY in header_of(path).get("__metadata__", ())
