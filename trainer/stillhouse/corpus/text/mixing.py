"""Decides how much of each source goes into train.bin and val.bin.

The result does not depend on how much of a source is already tokenised, so an interrupted job gives the same files.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from stillhouse import console
from stillhouse.corpus.text.spool import Spool
from stillhouse.errors import UserError
from stillhouse.recipe.data import Data

VAL_SHARE, VAL_MOST = 0.05, 1_000_000
SHORT_DOCUMENT = 4096  # tokens


class Mixer:
    def __init__(self, spools: list[Spool], data: Data, on_progress: Callable[[int], None]) -> None:
        self.spools, self.data, self.on_progress = spools, data, on_progress
        self.weights = [source.weight or 1.0 for source in data.sources]
        self.ran_out: set[int] = set()  # indices of the sources that had too little text

    def plan(self) -> list[tuple[range, range]]:
        """Each source's training tokens and validation tokens, as positions in its spool."""
        data = self.data
        if data.train_tokens:
            val = self._val_tokens(data.train_tokens)
            budget = data.train_tokens + val
            totals = self._by_tokens(budget) if data.mix_by == "tokens" else self._by_documents(budget)
            if sum(totals) < budget:
                val = round(val * sum(totals) / budget) or min(val, 2)
        else:
            totals = self._everything()
            val = self._val_tokens(sum(totals))
        if val == 1 or sum(totals) - val < 2:
            raise UserError(
                f"the sources give {sum(totals):,} tokens, too few for both training and validation; "
                "add text, check any filter, or change data.val_tokens"
            )
        val_by_source = _apportion(val, totals)
        return [
            self._split(spool, total - held_out, held_out)
            for spool, total, held_out in zip(self.spools, totals, val_by_source, strict=True)
        ]

    def _val_tokens(self, size: int) -> int:
        if self.data.val_tokens is not None:
            return self.data.val_tokens
        return max(min(int(size * VAL_SHARE), VAL_MOST), 2)

    def _reach(self, spool: Spool, tokens: float = 0, documents: int = 0) -> None:
        """Grows the spool until it has this many tokens and documents, or its source ends."""
        while not spool.exhausted and (spool.tokens < tokens or spool.documents < documents):
            spool.grow()
            self.on_progress(sum(spool.tokens for spool in self.spools))

    def _everything(self) -> list[int]:
        """Each source's tokens when there is no budget: all of them, or as many as the weights allow."""
        for spool in self.spools:
            self._reach(spool, math.inf)
        sizes = [spool.tokens if self.data.mix_by == "tokens" else spool.documents for spool in self.spools]
        if self.data.sources[0].weight is None or not all(sizes):
            self.ran_out = {i for i, size in enumerate(sizes) if not size}
            return [spool.tokens for spool in self.spools]
        level = min(size / weight for size, weight in zip(sizes, self.weights, strict=True))
        if self.data.mix_by == "documents":
            totals = self._first_documents(level)
        else:
            totals = [round(level * weight) for weight in self.weights]
        unused = sum(spool.tokens for spool in self.spools) - sum(totals)
        if unused > 0.01 * sum(totals):
            self.ran_out = {i for i, spool in enumerate(self.spools) if totals[i] == spool.tokens}
            console.warn(
                f"keeping to the weights leaves {unused:,} tokens unused; remove them, or set data.train_tokens"
            )
        return totals

    def _by_tokens(self, budget: int) -> list[int]:
        """Divides the budget among the sources by weight. If one runs out, the others make up the difference."""
        while True:
            weights = [0.0 if i in self.ran_out else weight for i, weight in enumerate(self.weights)]
            remaining = budget - sum(self.spools[i].tokens for i in self.ran_out)
            quotas = _apportion(remaining, weights)
            for spool, quota in zip(self.spools, quotas, strict=True):
                self._reach(spool, quota)
            short = {i for i, spool in enumerate(self.spools) if spool.tokens < quotas[i]}
            if not short:
                return [spool.tokens if i in self.ran_out else quotas[i] for i, spool in enumerate(self.spools)]
            self.ran_out |= short

    def _by_documents(self, budget: int) -> list[int]:
        """Finds the fewest documents per unit of weight that fill the budget, then cuts the last ones to fit."""
        low, high = 0.0, 1 / max(self.weights)
        totals = self._first_documents(high)
        while sum(totals) < budget:
            if all(spool.exhausted and total == spool.tokens for spool, total in zip(self.spools, totals, strict=True)):
                self.ran_out = set(range(len(totals)))
                return totals
            low, high = high, high * 1.1
            totals = self._first_documents(high)
        for _ in range(40):  # bisection
            middle = (low + high) / 2
            if sum(self._first_documents(middle)) < budget:
                low = middle
            else:
                high = middle
        under, over = np.array(self._first_documents(low)), np.array(self._first_documents(high))
        self.ran_out = {i for i, spool in enumerate(self.spools) if spool.documents < int(low * self.weights[i])}
        top_up = _apportion(budget - int(under.sum()), (over - under).tolist())
        return (under + top_up).tolist()

    def _first_documents(self, level: float) -> list[int]:
        """For each source, the number of tokens in its first `level * weight` documents."""
        totals = []
        for spool, weight in zip(self.spools, self.weights, strict=True):
            wanted = int(level * weight + 1e-9)
            self._reach(spool, documents=wanted)
            count = min(wanted, spool.documents)
            totals.append(int(spool.ends()[count - 1]) if count else 0)
        return totals

    def _split(self, spool: Spool, train: int, val: int) -> tuple[range, range]:
        """The positions of about `train` training tokens, and of about `val` validation tokens after them.

        The document that crosses the boundary goes to only one of the two splits. It is cut instead if that would
        leave validation far from its size, as with a few long books.
        """
        total = train + val
        if not (train and val):
            return range(train), range(train, total)
        # Tokenise on to the end of the document that crosses the boundary, but give up on a huge one.
        while True:
            ends = spool.ends()
            last_end = ends[-1] if len(ends) else 0
            if last_end >= train or spool.tokens > 2 * train or spool.exhausted:
                break
            self._reach(spool, spool.tokens + 1)
        crossing = int(np.searchsorted(ends, train))
        start = int(ends[crossing - 1]) if crossing else 0
        end = int(ends[crossing]) if crossing < len(ends) else math.inf
        if end <= 2 * train:
            self._reach(spool, end + val)
            if spool.tokens >= end + val:  # there is text to spare, so both sizes can be exact
                return range(train), range(int(end), int(end) + val)
            end_is_nearer = end - train < train - start
            leaves_enough_val = total - end >= max(val / 2, 2)
            if end_is_nearer and leaves_enough_val:
                return range(int(end)), range(int(end), total)
        # Validation may double to take the document whole. A very small one may grow by a short document.
        allowance = max(val, min(train * VAL_SHARE, SHORT_DOCUMENT))
        can_stay_whole = train - start <= min(allowance, train / 2)
        boundary = start if can_stay_whole else train
        return range(boundary), range(boundary, total)


def _apportion(total: int, weights: list[float] | list[int]) -> list[int]:
    """Whole numbers in proportion to `weights` that add up to `total`."""
    cumulative = np.cumsum([0, *weights])
    bounds = np.round(cumulative * total / (cumulative[-1] or 1))
    return np.diff(bounds).astype(np.int64).tolist()


def runs(spool: Spool, tokens: range, length: int) -> Iterator[range]:
    """Cuts a stretch of a spool at document ends, into runs of about `length` tokens or one document."""
    ends, start = np.asarray(spool.ends()), tokens.start
    while start < tokens.stop:
        following = int(np.searchsorted(ends, start + length))
        stop = min(int(ends[following]), tokens.stop) if following < len(ends) else tokens.stop
        yield range(start, stop)
        start = stop
