"""A model's weights under llama.cpp's names, in its layout, and in the type that each can be stored in."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from stillhouse.errors import UserError
from stillhouse.models import loading, stored_weights
from stillhouse.models.one_file import from_gguf
from stillhouse.models.stored_weights import Read, Stored
from stillhouse.models.to_gguf.architecture import Architecture

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

HEAD, ROPE_DIVISORS = "output.weight", "rope_freqs.weight"


def read_weights(folder: Path, config: PreTrainedConfig, architecture: Architecture) -> Stored:
    """Each gives fp32. A tied head is left out, as is the part of a Gemma 3 that reads pictures."""
    with torch.device("meta"):
        model = loading.new_causal_lm(config)
    stored = stored_weights.as_named_in(model, stored_weights.in_files(sorted(folder.glob("model*.safetensors"))))
    if missing := [name for name in model.state_dict() if name not in stored]:
        raise UserError(f"{folder} has no safetensors file with the weight {missing[0]}")
    stored = {name.replace("model.language_model.", "model."): stored[name] for name in model.state_dict()}

    names = from_gguf.our_names(architecture.name, architecture.config.num_hidden_layers, list(stored))
    names = {theirs: ours for theirs, ours in names.items() if not theirs.startswith(("v.", "mm."))}
    if stored[names[HEAD]] is stored[names[from_gguf.EMBEDDING]]:
        del names[HEAD]
    weights: Stored = {theirs: partial(_laid_out, theirs, stored[ours], architecture) for theirs, ours in names.items()}
    if (divisors := architecture.rope_divisors()) is not None:
        weights[ROPE_DIVISORS] = divisors.float
    return weights


def _laid_out(name: str, read: Read, architecture: Architecture) -> Tensor:
    weight = read().float()
    if from_gguf.has_one_added(name, architecture.name):
        return weight + 1
    if from_gguf.is_in_pairs(name, architecture.name):
        return weight.unflatten(0, (-1, 2, architecture.head_width // 2)).transpose(1, 2).flatten(0, 2)
    return weight


def stored_type(name: str, weight: Tensor, wanted: Type) -> Type:
    """`wanted`, unless the weight does not fit it."""
    lowest, highest = weight.aminmax()
    largest = torch.maximum(-lowest, highest)
    if not largest.isfinite():
        raise UserError(f"the weight {name} is not finite; export an earlier checkpoint")
    if weight.ndim == 1 or largest > torch.finfo(torch.float16).max:  # a quantized block's scale is an f16 too
        return Type.F32
    block_width, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Type.F16 if weight.shape[1] % block_width else wanted
