"""Estimating a model's memory use, by running a few tokens through a skeleton whose weights take no memory."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from stillhouse.errors import UserError, first_line
from stillhouse.models import loading, tower, trainable
from stillhouse.models.kernels.norm import use_lean_norms
from stillhouse.recipe.model import Model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

TRACED_LENGTHS = (4, 8)
USUAL_ACTIVATIONS = 30  # times the width, per token and layer, for a model that cannot be traced
QUANTIZED_BYTES = {"8bit": 1.0, "4bit": 0.5625}  # NF4 keeps an fp32 scale per 64 weights


@dataclass
class Footprint:
    trained: int = 0  # the number of trained parameters
    frozen_bytes: float = 0
    largest: int = 0  # elements in the largest trained parameter
    copies: float = 0  # bytes of the 16-bit copies of weights that autocast keeps for the backward pass
    per_token: float = 0  # bytes of activations kept for the backward pass
    per_token_checkpointed: float = 0  # the same with checkpointing: each layer's input, and what the final norm keeps
    layer_per_token: float = 0  # one layer's share of `per_token`
    per_prediction: float = 0  # bytes that an adapter keeps for each token, also for those of a shared beginning
    remedies: tuple[str, ...] = ()  # the task's own ways to need less
    head_rows: int = 0
    head_trained: bool = False
    logit_buffers: int = 1  # how many fp32 tensors the size of a chunk of logits the loss holds at once
    width: int = 0
    frozen: int = 0  # the number of frozen parameters
    depth: int = 0
    packs: bool = False  # whether it is expected to read a micro-batch as one row; only the real model can prove it
    query_bytes: int = 0  # per token and layer; attention's output is as large
    key_bytes: int = 0  # the same for its keys, and for its values


def skeleton(config: PreTrainedConfig, dtype: torch.dtype, causal: bool, trust_remote_code: bool) -> PreTrainedModel:
    """A model whose parameters are all views of one buffer of zeros."""
    from accelerate import init_empty_weights

    build = loading.new_causal_lm if causal else loading.new_tower
    with init_empty_weights(include_buffers=False):
        model = build(copy.deepcopy(config), trust_remote_code)
    size = max(p.numel() for p in model.parameters()) * dtype.itemsize
    zeros = torch.from_numpy(np.zeros(size, np.uint8)).view(dtype)  # NumPy's zeros take no memory until written
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(zeros[: parameter.numel()].view(parameter.shape)))
    model.tie_weights()
    return model


def weight_bytes(model: PreTrainedModel, quantize: str | None) -> float:
    """The size of the frozen weights. bitsandbytes quantizes the linear layers, but not the head."""
    linear = {m.weight for m in model.modules() if isinstance(m, nn.Linear) and m is not model.get_output_embeddings()}

    def element_bytes(parameter: Tensor) -> float:
        return QUANTIZED_BYTES[quantize] if quantize and parameter in linear else parameter.itemsize

    return sum(p.numel() * element_bytes(p) for p in model.parameters() if not p.requires_grad)


def measure(
    config: PreTrainedConfig,
    spec: Model,
    dtype: torch.dtype,
    causal: bool,
    trained: bool,
    autocast: bool,
    only_layers: bool = False,
) -> Footprint:
    """`dtype` is the training precision. With `autocast` the trained weights are fp32; without, all are in `dtype`."""
    weights_dtype = torch.float32 if autocast and trained and not spec.lora else dtype
    model = skeleton(config, weights_dtype, causal, spec.trust_remote_code)
    model.requires_grad_(trained)
    if spec.lora:
        trainable.add_lora(model, spec.lora)
        if not autocast:
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype)
    trainable.freeze_unread(model)
    if only_layers:
        trainable.freeze_all_but_layers(model)
    use_lean_norms(model)
    sizes = [p.numel() for p in model.parameters() if p.requires_grad]
    found = Footprint(
        trained=sum(sizes),
        frozen_bytes=weight_bytes(model, spec.quantize),
        largest=max(sizes, default=0),
        width=config.get_text_config().hidden_size,
        frozen=sum(p.numel() for p in model.parameters() if not p.requires_grad),
        packs=causal or any(getattr(module, "is_causal", False) for module in model.modules()),
    )
    if causal:
        head = model.get_output_embeddings().weight
        found.head_rows, found.head_trained = len(head), head.requires_grad
    if trained:
        found.depth = depth = tower.depth(config)
        found.query_bytes, found.key_bytes = (width * dtype.itemsize for width in _attention_widths(config))
        try:
            body = model.base_model if causal else model
            with torch.autocast("cpu", dtype, enabled=autocast and dtype != torch.float32):
                short, long = (_saved_bytes(body, length) for length in TRACED_LENGTHS)
        except Exception as error:  # model code can raise anything on a bad setting, or on a skeleton
            if spec.config:
                raise UserError(
                    f"model.config: the model does not run ({first_line(error)}); "
                    "heads must divide each other, and give an even head size"
                ) from None
            short, long = (
                length * USUAL_ACTIVATIONS * depth * found.width * dtype.itemsize for length in TRACED_LENGTHS
            )
        # The saved bytes grow linearly with length: the slope is activations, and the intercept is weight copies.
        found.per_token = (long - short) / (TRACED_LENGTHS[1] - TRACED_LENGTHS[0])
        found.copies = max(short - found.per_token * TRACED_LENGTHS[0], 0)
        found.layer_per_token = found.per_token / depth
        found.per_token_checkpointed = (depth + 3) * found.width * model.get_input_embeddings().weight.itemsize
    return found


def _attention_widths(config: PreTrainedConfig) -> tuple[int, int]:
    """The width of the queries and that of the keys, summed over all heads."""
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", None)
    if not heads:
        return 0, 0
    head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
    key_heads = getattr(text, "num_key_value_heads", None) or heads
    return heads * head_size, key_heads * head_size


def _saved_bytes(model: PreTrainedModel, length: int) -> int:
    """The bytes that autograd saves in a forward pass over `length` tokens, not counting the weights."""
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    saved: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()

    options = {"use_cache": False} if hasattr(model.config, "use_cache") else {}
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        model.eval()(input_ids=torch.zeros(1, length, dtype=torch.long), **options)
    return sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in weights)
