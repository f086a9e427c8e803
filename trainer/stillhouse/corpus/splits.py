"""Choosing the training and validation examples."""

from collections import Counter

import numpy as np

from stillhouse.corpus.sampler import scramble
from stillhouse.errors import UserError
from stillhouse.recipe.data import Data

ROLES = ("pool", "empty", "neg", "probe", "val")
DEFAULT_VAL_SIZE = 128


def split_rows(index: np.ndarray, data: Data, counts: Counter[str], unique: bool) -> dict[str, np.ndarray]:
    """Rows of each split, in file order. No example is in both train and val; `unique` drops all repeats."""
    roles, keys = index["role"], index["key"]
    pool = np.flatnonzero(roles == ROLES.index("pool"))
    special = np.flatnonzero((roles == ROLES.index("empty")) | (roles == ROLES.index("neg")))
    given = np.flatnonzero(roles == ROLES.index("val"))
    if data.validation:
        before = len(pool) + len(special)
        pool, special = (rows[~np.isin(keys[rows], keys[given])] for rows in (pool, special))
        counts["training examples dropped, as data.validation has them"] = before - len(pool) - len(special)
    if unique:
        # The first copy is kept. The recipe's own prompts come first in the index, so the sources' copies are dropped.
        _, first_rows = np.unique(keys, return_index=True)
        distinct = np.intersect1d(pool, first_rows)
        counts["duplicates dropped"] = len(pool) - len(distinct)
        pool = distinct
    if not len(pool):
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in (+counts).items()) or "there are no records"
        hint = ""
        if counts["chats over max_len skipped"]:
            hint = "; raise data.max_len"
            if data.overlong != "cut":
                hint += ", or set data.overlong=cut"
        raise UserError(f"nothing to train on in {', '.join(source.path for source in data.sources)}: {reasons}{hint}")

    salt = np.random.SeedSequence(data.seed).generate_state(1, np.uint64)[0]
    train, val = pool, given
    if not data.validation:
        val = _choose_val(pool, keys, data.val_size, salt)
        train = pool[~np.isin(keys[pool], keys[val])]
        counts["copies of validation examples dropped"] = len(pool) - len(train) - len(val)
    if data.limit:
        counts["beyond data.limit"] = max(len(train) - data.limit, 0)
        shuffled = np.argsort(scramble(keys[train], salt), kind="stable")
        train = np.sort(train[shuffled[: data.limit]])
    return {
        "train": train,
        "val": np.sort(val),
        "special": special,
        "probe": np.flatnonzero(roles == ROLES.index("probe")),
    }


def _choose_val(pool: np.ndarray, keys: np.ndarray, size: int | None, salt: np.uint64) -> np.ndarray:
    """Ranking by content keeps an example on its side of the split when others are added or reordered."""
    _, first, copies = np.unique(keys[pool], return_index=True, return_counts=True)
    size = min(DEFAULT_VAL_SIZE, len(first) // 10) if size is None else size
    if size >= len(first):
        raise UserError(f"data.val_size is {size}, but the data has only {len(first)} distinct examples; lower it")
    ranking = np.lexsort((scramble(keys[pool[first]], salt), copies > 1))  # examples without copies come first
    return pool[first[ranking[:size]]]
