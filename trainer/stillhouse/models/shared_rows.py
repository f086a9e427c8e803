"""Texts that share the rows of a padded batch, for a bidirectional model with relative positions, such as T5."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stillhouse.models import tower
from stillhouse.models.isolation import probe_documents
from stillhouse.models.kernels.collated import EXACT, Sizes, moved
from stillhouse.models.kernels.layout import lay_out
from stillhouse.models.modeling_stillhouse import LAST, side_by_side

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TOLERANCE = 1e-3  # of the states' norm, in fp32


def calls_for(texts: Sequence[Tensor], sizes: Sizes = EXACT) -> tuple[list[dict[str, Any]], Tensor]:
    """The arguments of each forward pass, and where each token is among the rows of their flattened outputs."""
    ids, batches = torch.cat(list(texts)), lay_out([len(text) for text in texts], True, sizes)
    calls = []
    for batch in batches:
        text_of = (batch.tokens < 0) if batch.starts is None else batch.starts  # padding is a text of its own
        mask = text_of[:, None, :, None] == text_of[:, None, None, :]
        calls.append({"input_ids": ids[batch.tokens], "attention_mask": mask})
    tokens = torch.cat([batch.tokens.flatten() for batch in batches])
    return calls, tokens.argsort()[-len(ids) :]


@torch.no_grad()
def can_share(model: PreTrainedModel, longest: int) -> bool:
    """Whether texts get the states that they have alone. A long one shows if the mask replaces a sliding window."""
    short = probe_documents(model.config)
    texts = [short[0].repeat(longest)[: max(longest, sum(map(len, short)))], *short]
    calls, places = calls_for(texts)
    try:
        alone = torch.cat([tower.layer_states(model, [text], [0], [LAST], model.device)[0] for text in texts])
        states = [side_by_side(model, [LAST], **moved(call, model.device))[0].flatten(0, 1) for call in calls]
    except Exception:  # model code that does not expect such a mask can raise anything
        return False
    difference = (torch.cat(states)[places] - alone).float().norm() / alone.float().norm()
    return bool(difference < max(TOLERANCE, 4 * torch.finfo(model.dtype).eps))
