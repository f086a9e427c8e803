"""What every kind of corpus hands to the sampler and the tasks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

SPLITS = ("train", "val", "special", "probe", "test", "comfyui")


@dataclass
class Example:
    ids: Tensor  # [L]
    source: str  # file:line
    # [L]. For a language model, weights[i] is the loss weight of predicting ids[i]. For an encoder, it is that of the
    # hidden state at position i, and None weighs all alike.
    weights: Tensor | None = None
    text: str = ""
    kind: str = "pool"  # or val, empty, neg, a probe's name, or a bundled test prompt's kind
    masked: int = 0  # how many of the last positions are padding that attention may not read
    y: Tensor | None = None  # the teacher's targets: [L, D], or one row per non-zero weight
    features: Tensor | None = None  # [L, F], the output of the frozen student
    pooled: Tensor | None = None  # [P], the teacher's one vector for the whole example
    draws: int = 0  # while a sampled cache is written, how many tokens of each distribution it keeps
    matched: Tensor | None = None  # for a student of another family, whether each row of `y` is a target

    @property
    def trained(self) -> Tensor:
        """The positions whose next token has a non-zero loss weight."""
        assert self.weights is not None
        return self.weights[1:].nonzero()[:, 0]

    @property
    def positions(self) -> Tensor:
        """The positions at which an encoder has a target."""
        return torch.arange(len(self.ids)) if self.weights is None else self.weights.nonzero()[:, 0]

    @property
    def inputs(self) -> Tensor:
        """The ids that a language model must read. Nothing after the last trained token can change the loss."""
        return self.ids[: int(self.trained[-1]) + 1]


class Examples(Protocol):
    """A split. Sizes and weights are known without reading the example, so every rank can lay out a whole step."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...

    def size(self, index: int) -> int:
        """The example's tokens, as `train.batch_tokens` counts them."""

    def weight(self, index: int) -> float:
        """The sum of its tokens' loss weights."""


@dataclass
class Subset:
    """Some rows of an index that has `size` and `weight` fields."""

    index: np.ndarray
    rows: np.ndarray | range
    read: Callable[[int], Example]

    def __post_init__(self) -> None:
        self._sizes, self._weights = np.asarray(self.index["size"]), np.asarray(self.index["weight"])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        return self.read(int(self.rows[index]))

    def size(self, index: int) -> int:
        return int(self._sizes[self.rows[index]])

    def weight(self, index: int) -> float:
        return float(self._weights[self.rows[index]])


@dataclass
class Picked:
    """Some examples of a split."""

    examples: Examples
    rows: Sequence[int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        return self.examples[self.rows[index]]

    def size(self, index: int) -> int:
        return self.examples.size(self.rows[index])

    def weight(self, index: int) -> float:
        return self.examples.weight(self.rows[index])


class Sample(Picked):
    """At most `most` examples of a split, evenly spaced."""

    def __init__(self, examples: Examples, most: int) -> None:
        count = min(most, len(examples))
        super().__init__(examples, [index * len(examples) // count for index in range(count)])


@dataclass
class Changed:
    """A split whose examples are changed as they are read. Their sizes and weights stay."""

    examples: Examples
    change: Callable[[Example], Example]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.change(self.examples[index])

    def size(self, index: int) -> int:
        return self.examples.size(index)

    def weight(self, index: int) -> float:
        return self.examples.weight(index)


@dataclass
class Corpus:
    splits: dict[str, Examples]  # train and val; prompts also have special, probe, test and comfyui
    sources: list[list[int]]  # [examples, tokens] of each source; the train split holds them in this order
    fingerprint: str
    longest: int
    largest_id: int

    @property
    def has_bundled_prompts(self) -> bool:
        """Then those are its last source, and their test set is the split `test`."""
        return bool(self.splits.get("test"))

    @property
    def train_tokens(self) -> int:
        return sum(tokens for _, tokens in self.sources)

    @property
    def all_tokens(self) -> int:
        """An estimate, from the training examples' mean length."""
        return self.train_tokens * sum(map(len, self.splits.values())) // len(self.splits["train"])


def in_one_row(tensors: Iterable[Tensor | None]) -> Tensor:
    """Concatenates the tensors that are not None."""
    with torch.autocast("cpu", enabled=False):  # fp16 autocast refuses to concatenate bf16 tensors
        return torch.cat([tensor for tensor in tensors if tensor is not None])


def iterate(*splits: Examples) -> Iterator[Example]:
    return (split[i] for split in splits for i in range(len(split)))


def read_all(examples: Examples) -> list[Example]:
    """Reads a small split whole."""
    return list(iterate(examples))


def first_use(corpus: Corpus, marked: Tensor) -> tuple[str, int] | None:
    """The source and the id of the first token for which `marked[id]` holds."""
    for example in iterate(*corpus.splits.values()):
        if len(found := example.ids[marked[example.ids]]):
            return example.source, int(found[0])
    return None
