"""Storing an export's weights in 16 bits."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models.modeling_stillhouse import StillhouseEncoder


def cast_export(folder: Path, dtype: torch.dtype, trust_remote_code: bool = False) -> None:
    """Rewrites each transformers model in a draft of an export. A LoRA's own folder stays as it is."""
    for config in folder.rglob("config.json"):
        files, settings = sorted(config.parent.glob("model*.safetensors")), json.loads(config.read_bytes())
        kept = _kept_in_fp32(config.parent, settings, dtype, trust_remote_code) if files else set()
        size = sum(_cast_file(file, dtype, kept) for file in files)
        _write(config, _with_dtype(settings, str(dtype).removeprefix("torch.")))
        if (index := config.with_name("model.safetensors.index.json")).exists():
            listing = json.loads(index.read_bytes())
            listing["metadata"]["total_size"] = size
            _write(index, listing)


def _kept_in_fp32(folder: Path, settings: dict[str, Any], dtype: torch.dtype, trust_remote_code: bool) -> set[str]:
    """The stored names of what transformers keeps in fp32 when it loads this model, such as a router's bias."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    if not (names := settings.get("architectures")):  # a user's own task wrote it
        return set()
    auto = "AutoModelForCausalLM" if "AutoModelForCausalLM" in settings.get("auto_map", ()) else "AutoModel"
    kind = getattr(transformers, names[0], None) or getattr(transformers, auto)  # `save_pretrained` wrote the name
    kind = StillhouseEncoder if names[0] == StillhouseEncoder.__name__ else kind
    model = kind.from_pretrained(folder, dtype=dtype, device_map="meta", trust_remote_code=trust_remote_code)
    kept = {name: tensor for name, tensor in model.state_dict().items() if tensor.dtype == torch.float32}
    return {*kept, *revert_weight_conversion(model, dict(kept))}


def _cast_file(file: Path, dtype: torch.dtype, kept: set[str]) -> int:
    """Returns the bytes of its tensors."""
    with safe_open(file, "pt", backend="pread") as opened:
        metadata = opened.metadata()
    tensors = {}
    for name, tensor in load_file(file, backend="pread").items():  # a mapped file could not be written over
        is_cast = tensor.is_floating_point() and name not in kept
        tensors[name] = tensor.to(dtype) if is_cast else tensor
        if tensors[name].isinf().sum() > tensor.isinf().sum():
            raise UserError(f"{name} has values that are too large for fp16; use --dtype bf16")
    save_file(tensors, file, metadata)
    return sum(tensor.nbytes for tensor in tensors.values())


def _with_dtype(config: dict[str, Any], name: str) -> dict[str, Any]:
    parts = {key: _with_dtype(v, name) for key, v in config.items() if isinstance(v, dict) and v.get("dtype")}
    return config | parts | {"dtype": name}


def _write(file: Path, content: dict[str, Any]) -> None:
    file.write_bytes(storage.json_bytes(content))
