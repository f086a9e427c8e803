"""How far a step moves the weights, from an even sample of them, so that no second copy is held."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stillhouse.engine.backends.plain import Piece
from stillhouse.health.gradients import Layers

SAMPLE = 8192  # values of each parameter


class UpdateSample:
    """Create it before the optimizer's step, and call `squares` after it."""

    def __init__(self, pieces: Sequence[Piece], parameters: Sequence[Tensor], layers: Layers) -> None:
        self._layers = len(layers)
        self._layer_of_piece = [layers.of_parameter[piece.index] for piece in pieces]
        # `| 1` makes the stride odd, so that the sample does not fall in only a few columns of a matrix.
        self._strides = [parameters[piece.index].numel() // SAMPLE | 1 for piece in pieces]
        self._views = [
            piece.master[-piece.start % stride :: stride] for piece, stride in zip(pieces, self._strides, strict=True)
        ]
        self._before = torch.cat(self._views) if pieces else None

    def squares(self) -> Tensor:
        """[layers, 2]: the squared norms of the update and of the weights before it. Ranks' tables can be summed."""
        table = torch.zeros(self._layers, 2, dtype=torch.float64)
        if self._before is None:
            return table
        sizes = [len(view) for view in self._views]
        moves = torch.cat(self._views).sub_(self._before)
        norms = torch.stack(torch._foreach_norm([*moves.split(sizes), *self._before.split(sizes)]))
        squares = norms.cpu().double().view(2, -1).square() * torch.tensor(self._strides)
        return table.index_add_(0, torch.tensor(self._layer_of_piece), squares.T)
