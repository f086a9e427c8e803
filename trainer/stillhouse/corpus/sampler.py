"""Which examples make up each step. This depends on the seed and the position, never on the hardware."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stillhouse.corpus.examples import Corpus, Example, Examples

BLOCK = 1024
ROUNDS = 6
OWN_SHARE = 1 / 3  # beside the bundled prompts, the user's own get at least this much


class Draw(NamedTuple):
    """An example that has been chosen but not yet read."""

    examples: Examples
    row: int
    size: int

    @property
    def weight(self) -> float:
        return self.examples.weight(self.row)

    def read(self) -> Example:
        return self.examples[self.row]


@dataclass
class Share:
    """One part of the mix: some rows of a split, and how many tokens they contribute to an epoch."""

    examples: Examples
    rows: range
    tokens: float


def shares(corpus: Corpus, weights: Sequence[float | None]) -> list[Share]:
    """The user's sources, mixed by `weights` if each has one and otherwise by size; and then any bundled prompts."""
    tokens: list[float] = [size for _, size in corpus.sources]
    own, bundled = (tokens[:-1], tokens[-1:]) if corpus.has_bundled_prompts else (tokens, [])
    total, given = sum(own), [weight for weight in weights if weight]
    if len(own) > 1 and len(given) == len(own):
        own = [total * weight / sum(given) for weight in given]
    if 0 < total < (least := sum(bundled) * OWN_SHARE / (1 - OWN_SHARE)):
        own = [size * least / total for size in own]

    mix, start = [], 0
    for (count, _), wanted in zip(corpus.sources, own + bundled, strict=True):
        if count:
            mix.append(Share(corpus.splits["train"], range(start, start + count), wanted))
        start += count
    return mix


def scramble(values: np.ndarray, key: int | np.uint64) -> np.ndarray:
    """A keyed 64-bit hash of each value (SplitMix64's finaliser)."""
    x = values.astype(np.uint64) ^ np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permute(positions: np.ndarray, count: int, seed: Sequence[int]) -> np.ndarray:
    """Maps positions through a seeded permutation of range(count). A Feistel network avoids building all of it."""
    half = np.uint64((max(count - 1, 1).bit_length() + 1) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = np.random.SeedSequence(list(seed)).generate_state(ROUNDS, np.uint64)
    result = positions.astype(np.uint64)
    pending = np.ones(len(result), bool)
    while pending.any():  # the network permutes a power of four, so values beyond `count` go round again
        left, right = result[pending] >> half, result[pending] & mask
        for key in keys:
            left, right = right, left ^ (scramble(right, key) & mask)
        result[pending] = (left << half) | right
        pending = result >= count
    return result.astype(np.int64)


@lru_cache(maxsize=256)
def _order(count: int, seed: tuple[int, ...], block: int) -> list[int]:
    """One block of the shuffled order of range(count)."""
    positions = np.arange(block * BLOCK, min((block + 1) * BLOCK, count))
    return permute(positions, count, seed).tolist()


class Sampler:
    """Draws whole examples up to `batch_tokens` per step, each from the share that is furthest behind."""

    def __init__(self, mix: list[Share], batch_tokens: int, seed: int, epochs: float | None = None) -> None:
        self.mix, self.batch_tokens, self.seed = mix, batch_tokens, seed
        self.epochs = epochs or math.inf
        self.examples_drawn = [0] * len(mix)
        self.tokens_drawn = [0] * len(mix)

    @property
    def epoch(self) -> float:
        """Epochs completed so far."""
        return self._furthest_behind()[0]

    def next_step(self) -> list[Draw]:
        """The next step's examples. With `epochs`, the last step is short and later ones are empty."""
        draws: list[Draw] = []
        room = self.batch_tokens
        while True:
            progress, i = self._furthest_behind()
            if progress >= self.epochs:
                return draws
            share = self.mix[i]
            epoch, position = divmod(self.examples_drawn[i], len(share.rows))
            order = _order(len(share.rows), (self.seed, i, epoch), position // BLOCK)
            row = share.rows[order[position % BLOCK]]
            size = share.examples.size(row)
            if size > room and draws:
                return draws
            draws.append(Draw(share.examples, row, size))
            room -= size
            self.examples_drawn[i] += 1
            self.tokens_drawn[i] += size

    def upcoming(self) -> list[Draw]:
        """What `next_step` will give."""
        state, draws = self.state_dict(), self.next_step()
        self.load_state_dict(state)
        return draws

    def steps_left(self) -> int:
        """How many more steps `epochs` allows."""
        state = self.state_dict()
        steps = sum(1 for _ in iter(self.next_step, []))
        self.load_state_dict(state)
        return steps

    def _furthest_behind(self) -> tuple[float, int]:
        """The progress, in epochs, and the index of the share that has made the least."""
        return min((self.tokens_drawn[i] / share.tokens, i) for i, share in enumerate(self.mix))

    def state_dict(self) -> dict[str, list[int]]:
        return {"examples_drawn": list(self.examples_drawn), "tokens_drawn": list(self.tokens_drawn)}

    def load_state_dict(self, state: dict[str, list[int]]) -> None:
        self.examples_drawn, self.tokens_drawn = list(state["examples_drawn"]), list(state["tokens_drawn"])
