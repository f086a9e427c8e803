"""How far a step moves the weights, from an even sample of them, so that no second copy is held."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stillhouse.engine.backend import Piece

SAMPLE = 8192  # values of each parameter


class UpdateSample:
    """Make it before the optimizer's step, and read it after."""

    def __init__(self, pieces: Sequence[Piece], parameters: Sequence[Tensor]) -> None:
        self.rows = len(parameters)
        self._samples = []
        for piece in pieces:
            stride = parameters[piece.index].numel() // SAMPLE | 1  # odd, so that it does not keep to a few columns
            view = piece.master[-piece.start % stride :: stride]
            self._samples.append((piece.index, stride, view, view.clone()))

    def squares(self) -> Tensor:
        """[parameters, 2]: the squared size of the update and of the weights before it. It adds up across ranks."""
        table = torch.zeros(self.rows, 2, dtype=torch.float64)
        if self._samples:
            sums = [
                torch.stack([(now - before).square().sum(), before.square().sum()]) * stride
                for _, stride, now, before in self._samples
            ]
            table[[row for row, *_ in self._samples]] = torch.stack(sums).cpu().double()
        return table
