"""A GGUF file, as llama.cpp's converter writes it. What that converter changes in the weights is undone."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import numpy as np
import torch
from torch import Tensor

from stillhouse.files import storage
from stillhouse.models.one_file.contents import HEAD, Contents, Weight

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# transformers' name for a text model, and llama.cpp's. The converter may change another's weights in other ways.
ARCHITECTURES = {
    "t5": ("t5encoder", "t5"),
    "umt5": ("t5encoder", "t5"),
    "llama": ("llama",),
    "mistral": ("llama",),
    "qwen2": ("qwen2",),
    "qwen2_5_vl_text": ("qwen2vl",),
    "qwen3": ("qwen3",),
    "gemma": ("gemma",),
    "gemma2": ("gemma2",),
    "gemma3_text": ("gemma3",),
}
EMBEDDING, LAYERS = "token_embd.weight", ("blk.", "enc.blk.")
VALUES_AT_ONCE = 2**24
MOST_DROPPED_ROWS = 64  # the converter cuts Gemma 3's embedding to the tokens that its tokenizer has


@dataclass(frozen=True)
class _Place:
    """Where a weight lies. It is read from there, since Windows counts a mapped file against its memory."""

    file: Path
    start: int
    size: int
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType

    def read_into(self, weight: Tensor) -> Tensor:
        rows = weight.view(-1, self.shape[-1])[: math.prod(self.shape[:-1])]
        row_bytes = self.size // len(rows)
        with self.file.open("rb") as file:
            file.seek(self.start)
            for part in rows.split(math.ceil(VALUES_AT_ONCE / self.shape[-1])):
                stored = np.fromfile(file, np.uint8, len(part) * row_bytes).reshape(len(part), row_bytes)
                part.copy_(torch.from_numpy(gguf.dequantize(stored, self.kind)))
        return weight


def contents(file: Path, tower: PreTrainedModel) -> Contents:
    architecture, title, places = _header(file, storage.digest(file))
    description, config = f"a GGUF of the architecture {architecture}{title}", tower.config
    if config.model_type not in ARCHITECTURES:
        return Contents(f"{description}; we read GGUF only for {', '.join(ARCHITECTURES)}", {})
    if architecture not in ARCHITECTURES[config.model_type]:
        return Contents(description, {})

    ours = our_names(architecture, config.num_hidden_layers, [*tower.state_dict(), HEAD])
    weights = {ours.get(name, name): _weight(name, place, architecture, config) for name, place in places.items()}
    return Contents(description, {"": weights})


@lru_cache(maxsize=1)
def _header(file: Path, _digest: str) -> tuple[str, str, dict[str, _Place]]:
    """The architecture, the model's name, and the weights. With a large vocabulary, reading it takes many seconds."""
    reader = gguf.GGUFReader(file)
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise ValueError("it is big-endian")
    architecture, title = (reader.get_field(f"general.{key}") for key in ("architecture", "name"))
    places = {
        x.name: _Place(file, x.data_offset, x.n_bytes, tuple(x.shape.tolist()[::-1]), x.tensor_type)
        for x in reader.tensors
    }
    return architecture.contents() if architecture else "unknown", f" ({title.contents()})" if title else "", places


def our_names(architecture: str, layers: int, names: list[str]) -> dict[str, str]:
    """By llama.cpp's names. Its table knows a decoder's weights as they are named in a whole language model."""
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    theirs, members = gguf.get_tensor_name_map(number, layers), (".weight", ".bias")
    found = {theirs.get_name(f"model.{name}", members) or theirs.get_name(name, members): name for name in names}
    return {name: ours for name, ours in found.items() if name}


def has_one_added(name: str, architecture: str) -> bool:
    """In transformers, Gemma adds one to a norm's weight as it computes. llama.cpp wants the sum."""
    return architecture.startswith("gemma") and name.endswith("norm.weight")


def is_in_pairs(name: str, architecture: str) -> bool:
    """RoPE turns pairs of channels. llama.cpp has these side by side, and transformers half a head apart."""
    return architecture == "llama" and (".attn_q." in name or ".attn_k." in name)


def _weight(name: str, place: _Place, architecture: str, config: PreTrainedConfig) -> Weight:
    shape = place.shape
    if name == EMBEDDING and architecture == "gemma3" and 0 < config.vocab_size - shape[0] <= MOST_DROPPED_ROWS:
        shape = (config.vocab_size, shape[1])

    def read(dtype: torch.dtype) -> Tensor:
        if has_one_added(name, architecture):
            return place.read_into(torch.zeros(shape)) - 1
        weight = place.read_into(torch.zeros(shape, dtype=dtype))
        if is_in_pairs(name, architecture):
            return _in_halves(weight, config.head_dim)
        return weight

    return Weight(shape, read, None if _can_unpack(place.kind) else place.kind.name)


def _in_halves(weight: Tensor, head_width: int) -> Tensor:
    return weight.unflatten(0, (-1, head_width // 2, 2)).transpose(1, 2).flatten(0, 2)


def _can_unpack(kind: gguf.GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
