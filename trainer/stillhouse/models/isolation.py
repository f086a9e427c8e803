"""Proving, on the model itself, that documents packed into one row cannot read each other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stillhouse.errors import first_line
from stillhouse.models.kernels import attention

PROBE_LENGTHS = (7, 5, 3)


def probe_documents(config: Any) -> list[Tensor]:
    """Three documents. The first has no token in common with the others, which begin alike."""
    vocabulary, count = config.get_text_config().vocab_size, sum(PROBE_LENGTHS)
    spacing = max(vocabulary // (count + 1), 1)
    first, second, third = (torch.arange(1, count + 1) * spacing % vocabulary).split(PROBE_LENGTHS)
    return [first, second, torch.cat([second[:2], third])]


def obstacle_to_packing(
    config: Any,
    run_packed: Callable[[list[list[Tensor]]], list[list[Tensor]]],
    gradient_crosses: Callable[[], bool] = lambda: True,
) -> str | None:
    """Why the model cannot be packed, or None if changing one document leaves the others exactly as they were.

    `run_packed` takes rows of documents, and gives each document's hidden states.

    A mixture of experts rounds differently when other tokens change their experts, though no token reads another.
    So a caller that can afford a backward pass gives `gradient_crosses`, which then has the last word.
    """
    if attention.works_in_chunks(config):
        return "its attention works in chunks"
    first, *others = probe_documents(config)
    try:
        before, after = run_packed([[first, *others], [first.flip(0), *others]])
        unchanged = torch.equal(torch.cat(before[1:]), torch.cat(after[1:]))
        return None if unchanged or not gradient_crosses() else "packed documents can read each other"
    except Exception as error:  # model code that does not expect packing fails in its own way
        return f"it does not run packed: {first_line(error)}"
