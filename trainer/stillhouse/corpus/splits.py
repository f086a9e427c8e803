"""Choosing the training and validation examples."""

from collections import Counter

import numpy as np

from stillhouse.corpus.sampler import scramble
from stillhouse.errors import UserError
from stillhouse.recipe.data import Data

ROLES = ("pool", "empty", "neg", "probe", "val")
DEFAULT_VAL_SIZE = 128
MOST_CHATS_OF_A_PROMPT = 32  # a message that more chats share is a greeting or an instruction, and not their prompt


def prompt_keys(candidates: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each example's first candidate for its prompt that is no greeting, or else its last.

    `candidates` are hashes, one example's after another's, and `counts` says how many each example has.
    """
    _, places, chats = np.unique(candidates, return_inverse=True, return_counts=True)
    is_usable = chats[places] <= min(MOST_CHATS_OF_A_PROMPT, len(counts) // 2)
    ends = counts.cumsum()
    is_usable[ends - 1] = True
    usable = np.flatnonzero(is_usable)
    return candidates[usable[usable.searchsorted(ends - counts)]]


def split_rows(
    index: np.ndarray, prompts: np.ndarray, data: Data, counts: Counter[str], unique: bool
) -> dict[str, np.ndarray]:
    """Rows of each split, in file order. No key in `prompts` is in both train and val; `unique` drops all repeats."""
    roles, keys = index["role"], index["key"]
    pool = np.flatnonzero(roles == ROLES.index("pool"))
    special = np.flatnonzero((roles == ROLES.index("empty")) | (roles == ROLES.index("neg")))
    given = np.flatnonzero(roles == ROLES.index("val"))
    if data.validation:
        before = len(pool) + len(special)
        is_given = np.isin(keys, keys[given]) | np.isin(prompts, prompts[given])
        pool, special = (rows[~is_given[rows]] for rows in (pool, special))
        counts["training examples dropped, as data.validation has them"] = before - len(pool) - len(special)
    if unique:
        # The recipe's own prompts come first in the index, so the sources' copies are dropped.
        distinct = np.intersect1d(pool, _first_copies(np.arange(len(keys)), keys))
        counts["duplicates dropped"] = len(pool) - len(distinct)
        pool = distinct
    if not len(pool):
        raise _nothing_left(data, counts)

    salt = np.random.SeedSequence(data.seed).generate_state(1, np.uint64)[0]
    train, val = pool, given
    if not data.validation:
        is_held = np.isin(prompts[pool], _hold_out(prompts[pool], data.val_size, salt))
        val = _first_copies(pool[is_held], keys)
        train = pool[~is_held & ~np.isin(keys[pool], keys[val])]
        counts["copies of validation examples dropped"] = len(pool) - len(train) - len(val)
    if data.limit:
        counts["beyond data.limit"] = max(len(train) - data.limit, 0)
        shuffled = np.argsort(scramble(prompts[train], salt), kind="stable")
        train = np.sort(train[shuffled[: data.limit]])
    return {
        "train": train,
        "val": np.sort(val),
        "special": special,
        "probe": np.flatnonzero(roles == ROLES.index("probe")),
    }


def _first_copies(rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return rows[np.unique(keys[rows], return_index=True)[1]]


def _hold_out(prompts: np.ndarray, size: int | None, salt: np.uint64) -> np.ndarray:
    """Ranking by content keeps a prompt on its side of the split when others are added or reordered."""
    distinct, examples = np.unique(prompts, return_counts=True)
    size = min(DEFAULT_VAL_SIZE, len(distinct) // 10) if size is None else size
    if size >= len(distinct):
        raise UserError(
            f"data.val_size is {size}, but the data has only {len(distinct)} distinct examples; lower it. "
            "Those with the same prompt count as one"
        )
    ranking = np.lexsort((scramble(distinct, salt), examples > 1))  # prompts that occur once come first
    return distinct[ranking[:size]]


def _nothing_left(data: Data, counts: Counter[str]) -> UserError:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in (+counts).items()) or "there are no records"
    hint = ""
    if counts["chats over max_len skipped"]:
        hint = "; raise data.max_len"
        if data.overlong != "cut":
            hint += ", or set data.overlong=cut"
    return UserError(f"nothing to train on in {', '.join(source.path for source in data.sources)}: {reasons}{hint}")
