"""Hidden states of a text tower, for examples of unequal length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stillhouse.errors import UserError
from stillhouse.models.kernels.packing import Pack

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def depth(config: PreTrainedConfig) -> int:
    return config.get_text_config().num_hidden_layers


def check_layers(layers: Sequence[int], config: PreTrainedConfig, key: str) -> None:
    count = depth(config) + 1
    wrong = [layer for layer in layers if not -count <= layer < count]
    if wrong:
        raise UserError(f"{key}: there is no layer {wrong[0]}; this model's hidden_states go from 0 to {count - 1}")


def pad(ids: Sequence[Tensor], masked: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Ids padded on the right, and their attention mask, which also hides each example's last `masked` positions."""
    padded = pad_sequence(list(ids), batch_first=True)
    visible = torch.tensor([len(row) - hidden for row, hidden in zip(ids, masked, strict=True)])
    return padded, (torch.arange(padded.shape[1]) < visible[:, None]).long()


def layer_states(
    tower: PreTrainedModel, ids: Sequence[Tensor], masked: Sequence[int], layers: Sequence[int], device: torch.device
) -> list[Tensor]:
    """For each example, the chosen layers concatenated, from one forward pass: [L, len(layers) * D]."""
    padded, mask = (x.to(device, non_blocking=True) for x in pad(ids, masked))
    states = _side_by_side(tower, layers, input_ids=padded, attention_mask=mask)
    return [row[: len(example)] for row, example in zip(states.unbind(), ids, strict=True)]


def packed_states(tower: PreTrainedModel, ids: list[Tensor], layers: Sequence[int], device: torch.device) -> Tensor:
    """Like `layer_states`, but packed into one row, [N, len(layers) * D], for a tower with per-document attention."""
    pack = Pack(ids, device)
    return pack.spread(_side_by_side(tower, layers, **pack.inputs()).squeeze(0))


def _side_by_side(tower: PreTrainedModel, layers: Sequence[int], **inputs: Tensor | Pack) -> Tensor:
    options = {"use_cache": False} if getattr(tower.config, "use_cache", False) else {}
    output = tower(**inputs, output_hidden_states=list(layers) != [-1], **options)
    states = [output.last_hidden_state if i == -1 else output.hidden_states[i] for i in layers]
    return torch.cat(states, -1)
