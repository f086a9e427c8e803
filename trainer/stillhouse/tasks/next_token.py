"""The module that the language-model tasks train, and its micro-batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.corpus.examples import Example, in_one_row
from stillhouse.models import causal
from stillhouse.models.kernels import packing
from stillhouse.models.kernels.collated import EXACT, Collated, Sizes, with_last_repeated, with_zeros
from stillhouse.models.kernels.head import TokenLoss, chunked_loss
from stillhouse.models.token_rows import TokenRows, saved_tokens
from stillhouse.tasks.base import Output


@dataclass(frozen=True)
class TokenBatch(Collated):
    """The tensors have a row for each trained token, and then padding with no weight."""

    arguments: dict[str, Any]  # the model's
    rows: Tensor  # of its flattened output, from which each token is predicted
    targets: Tensor
    weights: Tensor
    y: Tensor | None  # the teacher's targets
    matched: Tensor | None
    counts: list[int]  # each example's trained tokens

    @classmethod
    def of(cls, examples: list[Example], packed: bool, sizes: Sizes = EXACT) -> "TokenBatch":
        documents, trained = [example.inputs for example in examples], [example.trained for example in examples]
        arguments, places = (
            packing.packed(documents, sizes.on_gpu, sizes) if packed else packing.padded(documents, sizes)
        )
        starts = packing.first_positions([len(ids) for ids in documents])
        rows = places[torch.cat([own + start for own, start in zip(trained, starts, strict=True)])]
        size = sizes.of(len(rows))

        def column(tensors: list[Tensor | None]) -> Any:
            return None if tensors[0] is None else with_last_repeated(in_one_row(tensors), size)

        pairs = list(zip(examples, trained, strict=True))
        weights = in_one_row(example.weights[own + 1] for example, own in pairs if example.weights is not None)
        return cls(
            arguments=arguments,
            rows=with_last_repeated(rows, size),
            targets=column([example.ids[own + 1] for example, own in pairs]),
            weights=with_zeros(weights, size),
            y=column([example.y for example in examples]),
            matched=column([example.matched for example in examples]),
            counts=[len(own) for own in trained],
        )


class NextToken(nn.Module):
    def __init__(self, model: Any, loss: Callable[[TokenBatch], TokenLoss]) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        self.token_rows: TokenRows | None = None

    def train_rows(self, ids: list[int]) -> None:
        """Lets these tokens' rows be trained, although the embedding and the head are frozen."""
        if ids:
            self.token_rows = TokenRows(self.model, ids)

    def expect_weights(self, names: Iterable[str]) -> None:
        """Before a checkpoint is loaded: a run keeps the rows that it began with, which may be none."""
        self.train_rows(saved_tokens(names))

    def update_model(self) -> None:
        if self.token_rows:
            self.token_rows.write_into(self.model)

    def forward(self, batch: TokenBatch, grad_scale: float = 1.0) -> Output:
        self.update_model()
        hidden = causal.head_inputs(self.model, **batch.arguments).flatten(0, 1).index_select(0, batch.rows)
        head, token_loss, weights = causal.head_of(self.model), self.loss(batch), batch.weights
        row_gradients: list[Tensor] = []
        if self.token_rows:
            token_loss = self.token_rows.watching(token_loss, row_gradients)
        loss, metrics = chunked_loss(hidden, head, weights, token_loss, grad_scale)
        if self.token_rows and row_gradients:
            loss = loss + self.token_rows.link_head(hidden, head, torch.cat(row_gradients) * weights[:, None])
        return Output(loss, metrics * weights[:, None], batch.counts)
