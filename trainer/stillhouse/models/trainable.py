"""Choosing which of a model's weights are trained, and whether its activations are recomputed."""

from __future__ import annotations

import re
from types import MethodType
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.errors import UserError, first_line
from stillhouse.recipe.model import Lora

if TYPE_CHECKING:
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer
    from transformers import PreTrainedModel

UNREAD = re.compile(r"(^|\.)(vision|visual|audio|multi_modal|embed_vision|embed_audio|pooler)")
PLAIN_LORA_LAYERS = ("Linear", "Linear4bit", "Linear8bitLt")  # not peft's layers for embeddings or stacked experts


def add_lora(model: PreTrainedModel, lora: Lora) -> PeftModel:
    """Freezes the model and adds fp32 LoRA weights to it, in place. Returns peft's wrapper, which saves and merges."""
    from peft import LoraConfig, get_peft_model
    from transformers import Conv1D

    targets = [] if lora.targets == ["all-linear"] else lora.targets
    tied = model.get_input_embeddings().weight is getattr(model.get_output_embeddings(), "weight", None)
    for target in targets:
        found = [module for name, module in model.named_modules() if f".{name}".endswith(f".{target}")]
        if not found:
            leaves = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")}
            raise UserError(f"model.lora.targets: the model has no {target}; it has {', '.join(sorted(leaves))}")
        if tied and model.get_input_embeddings() in found:
            raise UserError(
                f"model.lora.targets: {target} is tied to the output head, which merging would change; remove it"
            )
    # Llama 4's routers count as linear layers, but return more than a tensor.
    routers = [name for name, m in model.named_modules() if isinstance(m, nn.Linear) and "Router" in type(m).__name__]
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        target_modules=targets or "all-linear",
        exclude_modules=routers or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),  # as in GPT-2
        task_type="CAUSAL_LM" if model.get_output_embeddings() is not None else None,
    )
    try:
        wrapper = get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"model.lora.targets: {first_line(error)}") from None
    for layer in model.modules():
        if hasattr(layer, "lora_A") and type(layer).__name__ in PLAIN_LORA_LAYERS:
            layer.forward = MethodType(_lora_forward, layer)
    return wrapper


def _lora_forward(layer: LoraLayer, x: Tensor) -> Tensor:
    """Computes what peft does, without its fp32 copy of the input or its extra passes to scale and add the output."""
    if layer.disable_adapters or layer.merged or layer.active_adapters != ["default"]:
        return type(layer).forward(layer, x)
    frozen = layer.base_layer(x)
    down, up = (part.default.weight.to(frozen.dtype) for part in (layer.lora_A, layer.lora_B))
    low_rank = F.linear(layer.lora_dropout.default(x).to(frozen.dtype), down) * layer.scaling["default"]
    return torch.addmm(frozen.flatten(0, -2), low_rank.flatten(0, -2), up.T).view_as(frozen)


def freeze_unread(model: nn.Module) -> None:
    """Freezes the parts that text does not pass through, which weight decay would otherwise shrink."""
    for name, parameter in model.named_parameters():
        if UNREAD.search(name):
            parameter.requires_grad_(False)


def freeze_all_but_layers(model: PreTrainedModel) -> None:
    """Freezes the embeddings and the last norm.

    Embeddings that training moves would not go with those of the tokens that it never sees.
    Some of the last norm's weights are near zero, so one step could double a feature that the adapter standardises.
    """
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    in_layers = {parameter for stack in stacks for parameter in stack.parameters()}
    for parameter in set(model.parameters()) - in_layers:
        parameter.requires_grad_(False)


def switch_off_dropout(model: PreTrainedModel) -> None:
    """Of the model's own, and not of a LoRA. `eval()` would switch off gradient checkpointing too."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for owner in (module, getattr(module, "config", module)):  # either may hold a rate that `forward` reads
            vars(owner).update({key: 0.0 for key, rate in vars(owner).items() if "drop" in key and type(rate) is float})


def recompute_activations(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise UserError(f"{type(model).__name__} has no gradient checkpointing; set train.gradient_checkpointing=false")
    renamed = getattr(model, "activation_checkpointing_enable", None)  # only recent transformers have it
    enable = renamed or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    model.disable_input_require_grads()  # only reentrant checkpointing needs the inputs to require gradients
