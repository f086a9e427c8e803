"""A stand-in text encoder that notes what it is given, and which of its outputs are used.

Its outputs are noise plus a leaf of autograd, so the gradient of what the pipeline returns shows which were read.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stillhouse.models.modeling_stillhouse import BEFORE_NORM, LAST, Layer, Outputs, StillhouseConfig, TextEncoder

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

POOLED = ("pooler_output", "text_embeds")
# transformers would take these for settings of the stand-in itself.
NOT_INHERITED = ("model_type", "dtype", "transformers_version", "tie_word_embeddings", "is_encoder_decoder")


def numbers_of(config: PreTrainedConfig) -> dict[str, Any]:
    """The sizes and switches of a teacher's config, under all of their names."""
    text = config.get_text_config()
    settings = config.to_dict() | text.to_dict() | {name: getattr(text, name, None) for name in text.attribute_map}
    plain = {name: value for name, value in settings.items() if isinstance(value, int | float | str)}
    return {name: value for name, value in plain.items() if name not in NOT_INHERITED and not name.startswith("_")}


@dataclass
class Request:
    """One text that the encoder was given."""

    ids: Tensor  # [L]
    mask: Tensor | None
    row: int  # in its batch
    leaves: dict[Layer, Tensor]

    def read(self) -> dict[Layer, Tensor]:
        """After a backward pass: for each output that was used, whether it was at each position."""
        used = {name: leaf.grad[self.row, ..., 0] != 0 for name, leaf in self.leaves.items() if leaf.grad is not None}
        return {name: positions for name, positions in used.items() if positions.any()}

    def equals(self, other: Request) -> bool:
        return torch.equal(self.ids, other.ids)


class Recorder(TextEncoder):
    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, teacher: dict[str, Any], depth: int) -> None:
        super().__init__()
        layers: list[Layer] = [*range(depth + 1), LAST, BEFORE_NORM]
        self.config = StillhouseConfig(teacher=teacher, reading=asdict(Outputs(layers, depth, "masked", 0, None, True)))
        self.add_hook_points()
        self.watched: list[Layer] = [*layers, *POOLED]
        self.withheld: list[Layer] = []
        self.narrow: int | None = None  # a small width in place of the teacher's, for speed
        self.requests: list[Request] = []

    def width(self, output: Layer) -> int:
        return self.config.projection_dim if output == "text_embeds" else self.config.hidden_size

    def states(self, ids: Tensor, mask: Tensor | None) -> dict[Layer, Tensor]:
        pooled = "text_embeds" if self.config.teacher["is_projected"] else "pooler_output"
        states, leaves = {}, {}
        for name in (*self.outputs.layers, pooled):
            shape = ids.shape[:1] if name == pooled else ids.shape
            base, direction = noise((*shape, self.narrow or self.width(name)), ids.device)
            states[name] = base.to(self.dtype)
            if name in self.watched:
                leaves[name] = torch.zeros(*shape, 1, device=ids.device, requires_grad=True)
                states[name] = base + leaves[name] * direction
        masks = [None] * len(ids) if mask is None else list(mask.bool().cpu())
        self.requests += [Request(row, masks[i], i, leaves) for i, row in enumerate(ids.cpu())]
        return {name: x for name, x in states.items() if name not in self.withheld}


def noise(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Two new tensors of normal noise, the same at each call. They leave the global generator alone."""
    first, second = _noise(tuple(shape)).to(device, copy=True)
    return first, second


@lru_cache(maxsize=8)
def _noise(shape: tuple[int, ...]) -> Tensor:
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))


class AlwaysGrad(TorchFunctionMode):
    """Keeps autograd on through the `torch.no_grad()` and `detach()` that some pipelines use."""

    def __torch_function__(self, func: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.detach:
            return args[0]
        with torch.enable_grad():
            return func(*args, **kwargs or {})
