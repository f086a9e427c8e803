"""The shapes of the adapters that a recipe asks for. The adapter itself is in the export's modelling file."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from stillhouse.models import tower
from stillhouse.models.modeling_stillhouse import BLOCK_WIDTH, AdapterShape
from stillhouse.targets.outputs import outputs_of
from stillhouse.tasks.distill_hidden.recipe import AdapterOptions

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

DEFAULT_LAYERS = 6


def adapter_shapes(
    settings: AdapterOptions, student: PreTrainedConfig, targets: dict[str, Any], vocabulary: int, max_len: int
) -> dict[str, AdapterShape]:
    """`adapter` maps each token, and `pooler` maps a text's last token to the pooled output. Either may be absent."""
    layers, student_width = settings.layers, student.get_text_config().hidden_size
    width, causal = targets["width"], targets["teacher"]["causal"]
    pooled_width = targets.get("pipeline", {}).get("pooled_width", 0)
    shape = AdapterShape(
        layers, student_width, width, settings.width, settings.dropout, settings.attention_blocks, causal, max_len
    )
    token_width = int(settings.token_embeddings)
    padding_width = max_len.bit_length() - 1 if targets["prompts"].get("varied") else 0
    for_tokens = replace(shape, neighbours=settings.neighbours)
    shapes = {
        "adapter": replace(
            for_tokens,
            token_width=token_width,
            vocabulary=vocabulary if token_width else 0,
            padding_width=padding_width,
            padding_map=settings.padding_map and outputs_of(targets).padding != "none",
        ),
        "pooler": replace(shape, teacher_width=pooled_width, attention_blocks=0),
    }
    return {name: shape for name, shape in shapes.items() if shape.teacher_width}


def values_per_token(shape: AdapterShape) -> int:
    """Roughly how many activation values per token are kept for the backward pass."""
    context = 16 * BLOCK_WIDTH * shape.attention_blocks + 2 * shape.neighbours * shape.width
    padding = (shape.features + 2 * shape.teacher_width) * shape.padding_map
    return 5 * shape.features + 3 * shape.width + 8 * shape.teacher_width + context + padding


def default_layers(student: PreTrainedConfig) -> list[int]:
    """Evenly spaced ones."""
    depth = tower.depth(student)
    return sorted({max(round(depth * k / DEFAULT_LAYERS), 1) for k in range(1, DEFAULT_LAYERS + 1)})
