"""Choosing the training and validation examples."""

import math
from collections import Counter

import numpy as np

from stillhouse.corpus.sampler import OWN_SHARE, scramble
from stillhouse.errors import UserError
from stillhouse.recipe.data import Data

ROLES = ("pool", "empty", "neg", "probe", "val", "test")
BEYOND_LIMIT = "beyond data.limit"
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
    pool, given, probe, test = (np.flatnonzero(roles == ROLES.index(role)) for role in ("pool", "val", "probe", "test"))
    special = np.flatnonzero((roles == ROLES.index("empty")) | (roles == ROLES.index("neg")))

    def is_among(held: np.ndarray) -> np.ndarray:
        return np.isin(keys, keys[held]) | np.isin(prompts, prompts[held])

    is_given, before = is_among(given), len(pool) + len(special)
    pool, special = (rows[~is_given[rows]] for rows in (pool, special))
    counts["training examples dropped, as data.validation has them"] = before - len(pool) - len(special)
    is_tested = is_among(test)[pool]
    counts["training examples dropped, as a bundled test prompt has their tokens"] = int(is_tested.sum())
    pool = pool[~is_tested]
    test = test[~is_among(special)[test]]  # the recipe's own negatives are always trained
    if unique:
        # The recipe's own prompts come first in the index, so the sources' copies are dropped.
        distinct = np.intersect1d(pool, _first_copies(np.arange(len(keys)), keys))
        counts["duplicates dropped"] = len(pool) - len(distinct)
        pool = distinct
    is_bundled = index["source"] == len(data.sources)
    if data.sources and is_bundled[pool].all():
        raise _nothing_left(data, counts)

    train, val = pool, given
    if not data.validation:
        is_held = np.isin(prompts[pool], _hold_out(prompts[pool], is_bundled[pool], data))
        val = _first_copies(pool[is_held], keys)
        train = pool[~is_held & ~np.isin(keys[pool], keys[val])]
        counts["copies of validation examples dropped"] = len(pool) - len(train) - len(val)
    if data.limit:
        counts[BEYOND_LIMIT] += max(len(train) - data.limit, 0)
        ranked = train[np.argsort(ranks(prompts[train], data.seed), kind="stable")]
        train = np.sort(_first_of_each(ranked, is_bundled[ranked], data.limit, most_own=len(ranked)))
    return {"train": train, "val": np.sort(val), "special": special, "probe": probe, "test": test}


def ranks(prompts: np.ndarray, seed: int) -> np.ndarray:
    """The lowest are held out, and the next are within `data.limit`.

    Ranking by content keeps a prompt on its side of the split when others are added or reordered.
    """
    return scramble(prompts, np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


def _first_of_each(ranked: np.ndarray, is_bundled: np.ndarray, count: int, most_own: int) -> np.ndarray:
    """The first `count`. The user's own get their share of those, up to `most_own`, however they rank."""
    own, bundled = ranked[~is_bundled], ranked[is_bundled]
    share = min(math.ceil(OWN_SHARE * count), most_own)
    own = own[: max(share, count - len(bundled))]
    return np.concatenate([own, bundled[: count - len(own)]])


def _first_copies(rows: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return rows[np.unique(keys[rows], return_index=True)[1]]


def _hold_out(prompts: np.ndarray, is_bundled: np.ndarray, data: Data) -> np.ndarray:
    distinct, firsts, examples = np.unique(prompts, return_index=True, return_counts=True)
    size = min(DEFAULT_VAL_SIZE, len(distinct) // 10) if data.val_size is None else data.val_size
    if size >= len(distinct):
        raise UserError(
            f"data.val_size is {size}, but the data has only {len(distinct)} distinct examples; lower it. "
            "Those with the same prompt count as one"
        )
    ranked = firsts[np.lexsort((ranks(distinct, data.seed), examples > 1))]  # prompts that occur once come first
    return _first_of_each(prompts[ranked], is_bundled[ranked], size, most_own=np.sum(~is_bundled) // 10)


def _nothing_left(data: Data, counts: Counter[str]) -> UserError:
    own = {reason: count for reason, count in (+counts).items() if reason != BEYOND_LIMIT}
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in own.items()) or "there are no records"
    hint = ""
    if counts["chats over max_len skipped"]:
        hint = "; raise data.max_len"
        if data.overlong != "cut":
            hint += ", or set data.overlong=cut"
    return UserError(f"nothing to train on in {', '.join(source.path for source in data.sources)}: {reasons}{hint}")
