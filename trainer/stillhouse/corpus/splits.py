"""Choosing the training and validation examples."""

from collections import Counter

import numpy as np

from stillhouse.corpus.sampler import scramble
from stillhouse.errors import UserError
from stillhouse.recipe.data import Data

ROLES = ("pool", "empty", "neg", "probe")
DEFAULT_VAL_SIZE = 128


def split_rows(index: np.ndarray, data: Data, counts: Counter[str], unique: bool) -> dict[str, np.ndarray]:
    """Rows of each split, in file order. No example is in both train and val; `unique` drops all repeats."""
    roles, keys = index["role"], index["key"]
    pool = np.flatnonzero(roles == ROLES.index("pool"))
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

    _, first, copies = np.unique(keys[pool], return_index=True, return_counts=True)
    val_size = min(DEFAULT_VAL_SIZE, len(first) // 10) if data.val_size is None else data.val_size
    if val_size >= len(first):
        raise UserError(f"data.val_size is {val_size}, but the data has only {len(first)} distinct examples; lower it")

    # Ranking by content keeps an example on its side of the split when others are added or reordered.
    salt = np.random.SeedSequence(data.seed).generate_state(1, np.uint64)[0]
    ranking = np.lexsort((scramble(keys[pool[first]], salt), copies > 1))  # examples without copies come first
    val = pool[first[ranking[:val_size]]]
    train = pool[~np.isin(keys[pool], keys[val])]
    counts["copies of validation examples dropped"] = len(pool) - len(train) - len(val)
    if data.limit:
        counts["beyond data.limit"] = max(len(train) - data.limit, 0)
        shuffled = np.argsort(scramble(keys[train], salt), kind="stable")
        train = np.sort(train[shuffled[: data.limit]])
    return {
        "train": train,
        "val": np.sort(val),
        "special": np.flatnonzero((roles == ROLES.index("empty")) | (roles == ROLES.index("neg"))),
        "probe": np.flatnonzero(roles == ROLES.index("probe")),
    }
