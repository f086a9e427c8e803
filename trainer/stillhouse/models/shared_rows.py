"""Texts that share the rows of a padded batch, with a mask between them. It is for models that cannot be packed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stillhouse.models import loading, tower
from stillhouse.models.isolation import probe_documents
from stillhouse.models.kernels.collated import EXACT, Sizes, moved
from stillhouse.models.kernels.layout import AttentionBatch, lay_out
from stillhouse.models.modeling_stillhouse import LAST, side_by_side

if TYPE_CHECKING:
    from transformers import PreTrainedModel

TOLERANCE = 1e-3  # of the states' norm, in fp32
LONGEST_ROW = 4  # times the longest text, with any padding


@dataclass(frozen=True)
class Sharing:
    """What a model must be told, to read each text in a row as if it were alone."""

    needs_positions: bool  # or else it knows only the distances between tokens
    is_causal: bool
    longest: int = 0  # the longest text for which it has been proved

    def takes(self, texts: Sequence[Tensor], masked: Sequence[int]) -> bool:
        """A text that is all masked has nothing of its own to read, and some models then read the whole row."""
        return all(count < len(text) <= self.longest for text, count in zip(texts, masked, strict=True))

    def calls_for(
        self, texts: Sequence[Tensor], masked: Sequence[int], sizes: Sizes = EXACT
    ) -> tuple[list[dict[str, Any]], Tensor]:
        """The arguments of each forward pass, and where each token is among the rows of their flattened outputs.

        Nothing reads a text's last `masked` tokens.
        """
        ids, batches = torch.cat(list(texts)), lay_out([len(text) for text in texts], True, sizes)
        steps = [torch.arange(len(text)) for text in texts]
        is_read = torch.cat([own < len(own) - count for own, count in zip(steps, masked, strict=True)])
        calls = []
        for batch in batches:
            call = {"input_ids": ids[batch.tokens], "attention_mask": self._mask(batch, is_read)}
            if self.needs_positions:
                call["position_ids"] = torch.cat(steps)[batch.tokens]
            calls.append(call)
        tokens = torch.cat([batch.tokens.flatten() for batch in batches])
        return calls, tokens.argsort()[-len(ids) :]

    def _mask(self, batch: AttentionBatch, is_read: Tensor) -> Tensor:
        """[rows, 1, queries, keys]. A row's own padding is a text of its own."""
        is_padding = batch.tokens < 0
        text_of = is_padding if batch.starts is None else batch.starts
        mask = text_of[:, None, :, None] == text_of[:, None, None, :]
        mask &= (is_read[batch.tokens] | is_padding)[:, None, None, :]
        return mask.tril() if self.is_causal else mask


WAYS = (Sharing(False, False), Sharing(True, False), Sharing(True, True))  # as for T5, BERT and a decoder


def way_to_share(model: PreTrainedModel, longest: int) -> Sharing | None:
    """The way in which texts get the states that they have alone, if there is one."""
    longest = min(longest, loading.context_length(model.config) or longest)
    way = next((way for way in WAYS if _gives_the_same(model, way)), None)
    if way and _gives_the_same(model, way, longest) and _takes_a_long_row(model, way, longest):
        return replace(way, longest=longest)
    return None


@torch.no_grad()
def _gives_the_same(model: PreTrainedModel, way: Sharing, longest: int = 0) -> bool:
    """One text fills a row, so the others share a second. A long one shows if the mask replaces a sliding window."""
    short = probe_documents(model.config)
    length = max(longest, sum(map(len, short)))
    texts = [short[0].repeat(length)[:length], *short]
    masked = [number % 2 for number in range(len(texts))]
    calls, places = way.calls_for(texts, masked)
    try:
        alone = torch.cat(tower.layer_states(model, texts, masked, [LAST], model.device))
        states = [side_by_side(model, [LAST], **moved(call, model.device))[0].flatten(0, 1) for call in calls]
    except Exception:  # model code that does not expect such a mask can raise anything
        return False
    difference = (torch.cat(states)[places] - alone).float().norm() / alone.float().norm()
    return bool(difference < max(TOLERANCE, 4 * torch.finfo(model.dtype).eps))


@torch.no_grad()
def _takes_a_long_row(model: PreTrainedModel, way: Sharing, longest: int) -> bool:
    """CLIP holds the whole row to its limit on positions."""
    context = loading.context_length(model.config)
    if not way.needs_positions or not context or context >= LONGEST_ROW * longest:
        return True
    row = torch.zeros(1, context + 1, dtype=torch.long, device=model.device)
    try:
        model(input_ids=row, position_ids=row)
    except Exception:
        return False
    return True
