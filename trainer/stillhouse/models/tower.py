"""Hidden states of a text tower, for examples of unequal length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stillhouse.errors import UserError
from stillhouse.models.kernels.packing import Pack
from stillhouse.models.modeling_stillhouse import Layer, pad, side_by_side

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
    padded, mask = (x.to(device, non_blocking=True) for x in pad(ids, masked))
    states, output = side_by_side(tower, layers, input_ids=padded, attention_mask=mask)
    return [row[: len(example)] for row, example in zip(states.unbind(), ids, strict=True)], output


def packed_states(tower: PreTrainedModel, ids: list[Tensor], layers: Sequence[Layer], device: torch.device) -> Tensor:
    """Like `layer_states`, but packed into one row, [N, len(layers) * D], for a tower with per-document attention."""
    pack = Pack(ids, device)
    return pack.spread(side_by_side(tower, layers, **pack.inputs())[0].squeeze(0))
