"""Proving, on the model itself, that documents packed into one row cannot read each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stillhouse.errors import first_line
from stillhouse.models.kernels import attention
from stillhouse.models.loading import context_length

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

PROBE_LENGTHS = (7, 5, 3)


def probe_documents(config: PreTrainedConfig) -> list[Tensor]:
    """Three test documents. The first shares no token with the others, and those two share a prefix."""
    vocabulary, count = config.get_text_config().vocab_size, sum(PROBE_LENGTHS)
    spacing = max(vocabulary // (count + 1), 1)
    ids = torch.arange(1, count + 1) * spacing % vocabulary
    first, second, third = ids.split(PROBE_LENGTHS)
    return [first, second, torch.cat([second[:2], third])]


def with_other_tail(ids: Tensor) -> Tensor:
    """The same first token, and others after it. A causal model gives that token the same states in both."""
    return torch.cat([ids[:1], ids[1:].flip(0) // 2])


def _longer_than(context: int) -> list[Tensor]:
    """Documents that each fit the context, and together do not, as they share no beginning."""
    length = context // 2 + 1
    return [torch.full([length], token) for token in (1, 2)]


def obstacle_to_packing(
    config: PreTrainedConfig,
    run_packed: Callable[[list[list[Tensor]]], list[list[Tensor]]],
    row_tokens: int,
    gradient_crosses: Callable[[], bool] = lambda: True,
) -> str | None:
    """Why the model cannot be packed, or None if changing one document leaves the others exactly as they were.

    `run_packed` takes rows of documents, and gives each document's hidden states. The job's rows will have up to
    `row_tokens` tokens.

    A mixture of experts rounds differently when other tokens are routed differently, though no token reads another.
    So a caller that can afford a backward pass gives `gradient_crosses`, which decides when the outputs differ.
    """
    if attention.works_in_chunks(config):
        return "its attention works in chunks"
    first, *others = probe_documents(config)
    try:
        before, after = run_packed([[first, *others], [first.flip(0), *others]])
        unchanged = torch.equal(torch.cat(before[1:]), torch.cat(after[1:]))
        if not unchanged and gradient_crosses():
            return "packed documents can read each other"
        context = context_length(config)
        if context and row_tokens > context:  # CLIP and GPT-Neo hold the whole row to their limit on positions
            run_packed([_longer_than(context)])
        return None
    except Exception as error:  # model code that does not expect packing can raise anything
        return f"it does not run packed: {first_line(error)}"
