"""What a reader finds in a file, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    read: Callable[[torch.dtype], Tensor]  # a quantized weight comes in this type, and any other as it is stored
    quantization: str | None = None  # the name of one that we cannot read


@dataclass(frozen=True)
class Contents:
    description: str  # for a user who has named the wrong file
    # The models in it that may be the teacher, by the prefix of their names. Each has its weights under the names that
    # the teacher's text tower would give them, and any output head under HEAD.
    models: dict[str, dict[str, Weight]]
