"""Hidden states of a text tower, for examples of unequal length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stillhouse.errors import UserError
from stillhouse.models import causal
from stillhouse.models.isolation import probe_documents, with_other_tail
from stillhouse.models.kernels import packing
from stillhouse.models.kernels.collated import moved, select, unless_identity
from stillhouse.models.modeling_stillhouse import LAST, Layer, pad, side_by_side

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.utils import ModelOutput


def depth(config: PreTrainedConfig) -> int:
    return config.get_text_config().num_hidden_layers


def check_layers(layers: Sequence[int], config: PreTrainedConfig, key: str) -> None:
    count = depth(config) + 1
    wrong = [layer for layer in layers if not -count <= layer < count]
    if wrong:
        raise UserError(f"{key}: there is no layer {wrong[0]}; this model's hidden_states go from 0 to {count - 1}")


def layer_states(
    tower: PreTrainedModel, ids: Sequence[Tensor], masked: Sequence[int], layers: Sequence[Layer], device: torch.device
) -> list[Tensor]:
    """For each example, the chosen layers concatenated, from one forward pass: [L, len(layers) * D]."""
    return states_and_output(tower, ids, masked, layers, device)[0]


def states_and_output(
    tower: PreTrainedModel, ids: Sequence[Tensor], masked: Sequence[int], layers: Sequence[Layer], device: torch.device
) -> tuple[list[Tensor], ModelOutput]:
    padded, mask = pad(ids, masked)
    inputs = {"input_ids": padded, "attention_mask": None if mask.all() else mask}  # then nothing asks the device
    states, output = side_by_side(tower, layers, **moved(inputs, device))
    return [row[: len(example)] for row, example in zip(states.unbind(), ids, strict=True)], output


def packed_states(tower: PreTrainedModel, ids: list[Tensor], layers: Sequence[Layer], device: torch.device) -> Tensor:
    """Like `layer_states`, but packed into one row, [N, len(layers) * D], for a tower with per-document attention."""
    arguments, places = packing.packed(ids, device.type != "cpu")
    states = side_by_side(tower, layers, **moved(arguments, device))[0].squeeze(0)
    return select(states, moved(unless_identity(places, len(states)), states.device))


def enable_packing(tower: PreTrainedModel, row_tokens: int) -> bool:
    """Switches the tower to per-document attention, if it is causal and that provably isolates documents."""
    ids = probe_documents(tower.config)[0]
    with torch.no_grad():
        before, after = (_last_states(tower, [row], False)[0] for row in (ids, with_other_tail(ids)))
    is_causal = torch.allclose(before, after, rtol=1e-4, atol=1e-6)
    return is_causal and not causal.enable_packing(tower, row_tokens, _last_states)


def _last_states(tower: PreTrainedModel, documents: list[Tensor], packed: bool) -> Tensor:
    if packed:
        return packed_states(tower, documents, [LAST], tower.device)
    return torch.cat(layer_states(tower, documents, [0] * len(documents), [LAST], tower.device))
