"""The adapter, which maps a student's hidden states to the teacher's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stillhouse.models import tower
from stillhouse.models.kernels.packing import Padding, first_positions
from stillhouse.tasks.distill_hidden.recipe import AdapterOptions

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

HEAD_WIDTH = 64
BLOCK_WIDTH = 512
DEFAULT_LAYERS = 6


@dataclass
class AdapterShape:
    layers: list[int]
    student_width: int
    teacher_width: int
    width: int
    dropout: float
    attention_blocks: int
    causal: bool
    max_len: int

    @classmethod
    def of(
        cls, settings: AdapterOptions, student: PreTrainedConfig, teacher_width: int, causal: bool, max_len: int
    ) -> AdapterShape:
        layers, width = student_layers(settings, student), student.get_text_config().hidden_size
        return cls(
            layers, width, teacher_width, settings.width, settings.dropout, settings.attention_blocks, causal, max_len
        )

    @property
    def features(self) -> int:
        return len(self.layers) * self.student_width

    @property
    def values_per_token(self) -> int:
        """Roughly how many activation values per token are kept for the backward pass."""
        return 5 * self.features + 3 * self.width + 8 * self.teacher_width + 16 * BLOCK_WIDTH * self.attention_blocks


def student_layers(settings: AdapterOptions, student: PreTrainedConfig) -> list[int]:
    """The student layers that the adapter reads: those in the recipe, or else evenly spaced ones."""
    depth = tower.depth(student)
    if settings.layers:
        return settings.layers
    return sorted({max(round(depth * k / DEFAULT_LAYERS), 1) for k in range(1, DEFAULT_LAYERS + 1)})


class Adapter(nn.Module):
    """A linear map plus a residual MLP, which starts at zero, between standardised features and targets.

    A text's first token is an attention sink, whose activations can be a hundred times larger and point elsewhere.
    So it has statistics of its own (row 1 of each buffer) and its own linear map.
    """

    feature_mean: Tensor
    feature_std: Tensor
    target_mean: Tensor
    target_std: Tensor

    def __init__(self, shape: AdapterShape) -> None:
        super().__init__()
        self.shape = shape
        features = shape.features
        self.register_buffer("feature_mean", torch.zeros(2, features))
        self.register_buffer("feature_std", torch.ones(2, features))
        self.register_buffer("target_mean", torch.zeros(2, shape.teacher_width))
        self.register_buffer("target_std", torch.ones(2, 1))
        self.linear = nn.ParameterDict({kind: torch.zeros(shape.teacher_width, features) for kind in ("first", "rest")})
        self.up = nn.Linear(features, shape.width)
        self.down = _zeroed(nn.Linear(shape.width, shape.teacher_width))
        self.context = Context(shape) if shape.attention_blocks else None

    def normalise(self, features: Tensor) -> Tensor:
        """RMS-normalises each layer of each token, [N, F], which scales down attention sinks at any position.

        It computes in fp32, because the squares overflow fp16.
        """
        by_layer = features.float().unflatten(1, (len(self.shape.layers), -1))
        return F.rms_norm(by_layer, [self.shape.student_width]).flatten(1)

    def forward(self, features: Tensor, lengths: list[int]) -> Tensor:
        """Maps features [N, F] to fp32 predictions [N, D]. The N tokens are those of all texts, concatenated."""
        firsts = first_positions(lengths).to(features.device, non_blocking=True)
        normal = self.normalise(features)
        x_first = (normal.index_select(0, firsts) - self.feature_mean[1]) / self.feature_std[1]
        x = ((normal - self.feature_mean[0]) / self.feature_std[0]).index_copy(0, firsts, x_first)
        x = x.to(self.up.weight.dtype)
        hidden = F.gelu(self.up(F.dropout(x, self.shape.dropout, self.training)))
        if self.context:
            hidden = hidden + self.context(hidden, lengths)
        residual = self.down(hidden).float()
        y = (F.linear(x, self.linear["rest"]) + residual) * self.target_std[0] + self.target_mean[0]
        y_first = F.linear(x_first.to(x.dtype), self.linear["first"]) + residual.index_select(0, firsts)
        return y.index_copy(0, firsts, y_first * self.target_std[1] + self.target_mean[1])


class Context(nn.Module):
    """Attention blocks through which a token's prediction draws on the other tokens of its text."""

    def __init__(self, shape: AdapterShape) -> None:
        super().__init__()
        heads = math.ceil(shape.width / HEAD_WIDTH)
        width = min(BLOCK_WIDTH, heads * HEAD_WIDTH)
        self.enter = nn.Linear(shape.width, width)
        self.position = nn.Embedding(shape.max_len, width)
        nn.init.normal_(self.position.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(width, shape.causal) for _ in range(shape.attention_blocks))
        self.leave = nn.Linear(width, shape.width)

    def forward(self, hidden: Tensor, lengths: list[int]) -> Tensor:
        padding = Padding.of(lengths, hidden.device)
        steps = torch.arange(max(lengths), device=hidden.device)
        real = steps < torch.tensor(lengths).to(hidden.device, non_blocking=True)[:, None]
        positions = padding.unpad(steps.expand(len(lengths), -1)).clamp(max=self.position.num_embeddings - 1)
        x = self.enter(hidden) + self.position(positions)
        for block in self.blocks:
            x = block(x, padding, real[:, None, None])
        return self.leave(x)


class Block(nn.Module):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, padding: Padding, real: Tensor) -> Tensor:
        """Transforms x [N, width]. `real` [B, 1, 1, L] is False at padding."""
        qkv = padding.pad(self.qkv(self.norm(x)))
        q, k, v = qkv.unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)  # each [B, H, L, HEAD_WIDTH]
        mask = None if self.causal else real
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal)
        x = x + self.out(padding.unpad(mixed.transpose(1, 2)).flatten(1))
        return x + self.mlp(x)


def _zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
