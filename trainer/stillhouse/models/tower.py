"""Hidden states of a text tower, for examples of unequal length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stillhouse.errors import UserError


def depth(config: Any) -> int:
    return config.get_text_config().num_hidden_layers


def check_layers(layers: Sequence[int], config: Any, key: str) -> None:
    count = depth(config) + 1
    if wrong := [layer for layer in layers if not -count <= layer < count]:
        raise UserError(f"{key}: there is no layer {wrong[0]}; this model's hidden_states go from 0 to {count - 1}")


def pad(ids: Sequence[Tensor], masked: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Ids padded on the right, and their attention mask, which also hides each example's last `masked` positions."""
    padded = pad_sequence(list(ids), batch_first=True)
    visible = torch.tensor([len(row) - hidden for row, hidden in zip(ids, masked, strict=True)])
    return padded, (torch.arange(padded.shape[1]) < visible[:, None]).long()


def layer_states(
    tower: Any, ids: Sequence[Tensor], masked: Sequence[int], layers: Sequence[int], device: torch.device
) -> list[Tensor]:
    """One forward pass. For each example, the chosen layers side by side: [L, len(layers) * D]."""
    padded, mask = (x.to(device, non_blocking=True) for x in pad(ids, masked))
    options = {"use_cache": False} if getattr(tower.config, "use_cache", False) else {}
    output = tower(input_ids=padded, attention_mask=mask, output_hidden_states=list(layers) != [-1], **options)
    states = torch.cat(
        [output.last_hidden_state if layer == -1 else output.hidden_states[layer] for layer in layers], -1
    )
    return [row[: len(example)] for row, example in zip(states.unbind(), ids, strict=True)]
