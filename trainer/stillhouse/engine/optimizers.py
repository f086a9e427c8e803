"""Building the recipe's optimizer."""

from collections import defaultdict
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stillhouse.engine.muon import Muon
from stillhouse.errors import UserError
from stillhouse.recipe.schema import Optim


def make_optimizers(module: nn.Module, optim: Optim, lr_scales: dict[str, float]) -> list[Optimizer]:
    """One optimizer, or Muon and AdamW. `lr_scales` multiplies the learning rate of parameters by name prefix."""
    embeddings = [m for m in module.modules() if isinstance(m, nn.Embedding)]
    heads = [m.get_output_embeddings() for m in module.modules() if hasattr(type(m), "get_output_embeddings")]  # type: ignore[operator]
    tables = {layer.weight for layer in (*embeddings, *heads) if layer is not None}  # Muon does not suit them

    members = defaultdict(list)
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            scale = next((scale for prefix, scale in lr_scales.items() if name.startswith(prefix)), 1.0)
            for_muon = optim.name == "muon" and parameter.ndim == 2 and parameter not in tables
            decay = optim.weight_decay if parameter.ndim > 1 else 0.0
            members[for_muon, decay, scale].append(parameter)
    groups: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
    for (for_muon, decay, scale), parameters in members.items():
        groups[for_muon].append({"params": parameters, "weight_decay": decay, "lr_scale": scale})

    optimizers: list[Optimizer] = [Muon(groups[True])] if groups[True] else []
    return [*optimizers, _adamw(groups[False], optim)] if groups[False] else optimizers


def require_optimizer(optim: Optim) -> None:
    if optim.name == "adamw_8bit" and not find_spec("bitsandbytes"):
        raise UserError("optim.name: adamw_8bit needs bitsandbytes; run `pip install bitsandbytes`")


def _adamw(groups: list[dict[str, Any]], optim: Optim) -> Optimizer:
    if optim.name != "adamw_8bit":
        return torch.optim.AdamW(groups, optim.lr, optim.betas, optim.eps, fused=True)
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(groups, optim.lr, optim.betas, optim.eps)
