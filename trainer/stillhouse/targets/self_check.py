"""Proving, on a job's own lengths and mixes, that batching leaves the teacher's targets as they are."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stillhouse import console
from stillhouse.corpus.examples import Corpus, Example, Sample, read_all
from stillhouse.targets.batching import MOST_SHARING_IF_LARGE, Batching
from stillhouse.targets.cache import TargetCache
from stillhouse.targets.room import BATCH_MARGIN, RESIDENT_BATCH_TOKENS
from stillhouse.targets.shard import Targets
from stillhouse.targets.teacher import Teacher

TOLERANCE = {"fp32": 1e-3, "bf16": 3e-2, "fp16": 3e-2}
SAMPLE = 8


def choose_batching(teacher: Teacher, corpus: Corpus, rows: dict[str, np.ndarray]) -> tuple[Batching, float | None]:
    """The fastest batching whose targets match those of examples run one at a time, for these rows of each split.

    Also returns the largest difference as a fraction of the mean norm, or None if nothing was compared.
    """
    batching = teacher.batching()
    splits = [split for split in rows for _ in range(len(rows[split]))]
    if batching.size == 1 or len(splits) < 2:
        return replace(batching, size=1), None
    numbers = np.concatenate(list(rows.values()))
    sizes = np.fromiter((corpus.splits[split].size(row) for split, row in zip(splits, numbers, strict=True)), int)
    by_size = sizes.argsort(kind="stable")

    def read(chosen: np.ndarray) -> list[Example]:
        return [corpus.splits[splits[i]][int(numbers[i])] for i in chosen]

    evenly_spaced = np.linspace(0, len(sizes) - 1, min(SAMPLE, len(sizes))).round().astype(int)
    batching, difference = self_check(teacher, read(by_size[evenly_spaced]), int(sizes.sum()))
    if teacher.room.is_streamed:  # sized here, so that a resume with other free memory has the same batches
        longest_first = by_size[::-1]
        in_a_batch = sizes[longest_first].cumsum().searchsorted(MOST_SHARING_IF_LARGE * batching.tokens) + 1
        batching, _ = teacher.fitted(batching, read(longest_first[:in_a_batch]), BATCH_MARGIN)
    return batching, difference


def self_check(teacher: Teacher, sample: list[Example], job_tokens: int) -> tuple[Batching, float]:
    """`sample` goes from the job's shortest example to its longest."""
    batching = teacher.batching()
    batches = _hardest_batches(teacher, sample, batching)
    alone = [
        targets for batch in teacher.run([[example] for batch in batches for example in batch]) for targets in batch
    ]
    can_pack = teacher.can_pack(min(batching.tokens + len(sample[-1].ids), job_tokens))
    for packed in (True, False) if can_pack else (False,):
        together = [targets for batch in teacher.run(batches, packed) for targets in batch]
        difference = _difference(together, alone)
        console.say(
            f"Self-check: {'packed' if packed else 'padded'} batches differ from single prompts by "
            f"{difference:.4%} of the mean norm"
        )
        if difference <= TOLERANCE[teacher.precision]:
            return replace(teacher.batching(), packed=packed), difference
    console.warn(f"that is over {TOLERANCE[teacher.precision]:.1%}, so the teacher reads one prompt at a time")
    return replace(teacher.batching(), size=1), difference


def gives_stored_targets(teacher: Teacher, cache: TargetCache) -> bool:
    """Whether the teacher gives what a cache has, for a few of its examples. Samples cannot show that."""
    if cache.meta["identity"]["teacher.storage"] == "sampled":
        return False
    examples = read_all(Sample(cache.corpus().splits["train"], SAMPLE))
    found = [targets for (targets,) in teacher.run([[example] for example in examples])]
    stored = [{name: getattr(example, name) for name in found[0]} for example in examples]
    return _difference(found, stored) <= TOLERANCE["bf16"]  # in which they were stored


def _hardest_batches(teacher: Teacher, sample: list[Example], batching: Batching) -> list[list[Example]]:
    """Batches that mix the sample's lengths as widely as the job may: the longest goes with the shortest."""
    sides = replace(batching, tokens=2**62, size=None, tight=False).groups(list(map(teacher.inputs, sample)))
    tokens = teacher.spec.batch_tokens or RESIDENT_BATCH_TOKENS  # a larger batch would need sizing
    batches = []
    for longest, *others in sides:
        room = max(tokens // len(sample[longest].ids) - 1, 1)
        batches.append([sample[i] for i in (longest, *others[::-1][:room])])
    return batches


def _difference(found: list[Targets], expected: list[Targets]) -> float:
    differences = []
    for name in expected[0]:
        ours, theirs = (_rows(targets, name) for targets in (found, expected))
        differences.append(float((ours - theirs).abs().max() / theirs.norm(dim=1).mean()))
    return max(differences)


def _rows(targets: list[Targets], name: str) -> Tensor:
    return torch.cat([torch.atleast_2d(found[name]) for found in targets]).float()
