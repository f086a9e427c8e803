"""Storing an export's weights in 16 bits."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from stillhouse.errors import UserError

# An encoder's adapters compute in fp32, and their statistics do not survive rounding.
KEPT_IN_FP32 = ("adapter.", "pooler.")


def cast_export(folder: Path, dtype: torch.dtype) -> None:
    """Rewrites each transformers model in a draft of an export. A LoRA's own folder stays as it is."""
    for config in folder.rglob("config.json"):
        size = sum(_cast_file(file, dtype) for file in sorted(config.parent.glob("model*.safetensors")))
        _write(config, _with_dtype(json.loads(config.read_bytes()), str(dtype).removeprefix("torch.")))
        if (index := config.with_name("model.safetensors.index.json")).exists():
            listing = json.loads(index.read_bytes())
            listing["metadata"]["total_size"] = size
            _write(index, listing)


def _cast_file(file: Path, dtype: torch.dtype) -> int:
    """Returns the bytes of its tensors."""
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    tensors = {}
    for name, tensor in load_file(file).items():
        is_cast = tensor.is_floating_point() and not name.startswith(KEPT_IN_FP32)
        # It is a copy either way, since the original is mapped from the file that we write over.
        tensors[name] = tensor.to(dtype if is_cast else tensor.dtype, copy=True)
        if tensors[name].isinf().sum() > tensor.isinf().sum():
            raise UserError(f"{name} has values that are too large for fp16; use --dtype bf16")
    save_file(tensors, file, metadata)
    return sum(tensor.nbytes for tensor in tensors.values())


def _with_dtype(config: dict[str, Any], name: str) -> dict[str, Any]:
    parts = {key: _with_dtype(v, name) for key, v in config.items() if isinstance(v, dict) and v.get("dtype")}
    return config | parts | {"dtype": name}


def _write(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
