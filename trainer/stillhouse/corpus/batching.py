"""Dealing examples to ranks and cutting them into batches."""

from collections.abc import Sequence

from stillhouse.corpus.sampler import Draw

# Padding is allowed to take this share of a batch, or this many positions if that is more.
PADDING_SHARE = 0.05
PADDING_TOKENS = 64


def group_by_length(sizes: Sequence[int], budget: int, most: int | None = None, tight: bool = True) -> list[list[int]]:
    """Groups the indices of `sizes` into batches, longest first.

    A batch has at most `budget` tokens once padded, and at most `most` examples. `tight` also limits its padding.
    """
    groups: list[list[int]] = []
    tokens = 0
    for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        if groups:
            group = groups[-1]
            padded = sizes[group[0]] * (len(group) + 1)
            padding = padded - tokens - sizes[i]
            wasteful = tight and padding > max(PADDING_SHARE * padded, PADDING_TOKENS)
            if padded <= budget and len(group) != most and not wasteful:
                group.append(i)
                tokens += sizes[i]
                continue
        groups.append([i])
        tokens = sizes[i]
    return groups


def deal(draws: Sequence[Draw], ranks: int, budget: int, padded: bool) -> list[list[list[Draw]]]:
    """Each rank's micro-batches. Ranks get nearly equal tokens and the same number of micro-batches, some empty."""
    by_rank: list[list[Draw]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for draw in sorted(draws, key=lambda draw: -draw.size):
        lightest = loads.index(min(loads))
        by_rank[lightest].append(draw)
        loads[lightest] += draw.size
    cut = _pad if padded else _pack
    micro_batches = [cut(own, budget) for own in by_rank]
    count = max(map(len, micro_batches))
    for own_batches in micro_batches:
        while len(own_batches) < count:
            own_batches.insert(0, [])
    return micro_batches


def _pad(own: list[Draw], budget: int) -> list[list[Draw]]:
    groups = group_by_length([draw.size for draw in own], budget)
    return [[own[i] for i in group] for group in groups]


def _pack(own: list[Draw], budget: int) -> list[list[Draw]]:
    """First fit, longest first. An example larger than the budget gets a micro-batch to itself."""
    packs: list[list[Draw]] = []
    rooms: list[int] = []
    for draw in own:
        slot = next((i for i, room in enumerate(rooms) if room >= draw.size), len(packs))
        if slot == len(packs):
            packs.append([])
            rooms.append(budget)
        packs[slot].append(draw)
        rooms[slot] -= draw.size
    return packs
