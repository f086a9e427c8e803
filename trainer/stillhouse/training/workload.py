"""What a micro-batch really holds, found by packing some of the run's own."""

from dataclasses import dataclass
from itertools import islice

from stillhouse.corpus.batching import deal, group_by_length
from stillhouse.corpus.examples import Corpus, Example
from stillhouse.corpus.sampler import Sampler, shares
from stillhouse.models.footprint import Footprint
from stillhouse.models.kernels.collated import Sizes
from stillhouse.models.kernels.layout import lay_out
from stillhouse.models.kernels.packing import shared_beginnings
from stillhouse.recipe.schema import Recipe

SAMPLE = 12  # micro-batches


@dataclass(frozen=True)
class Workload:
    tokens: int  # that pass through the layers; a shared beginning counts once
    positions: int  # that attention reads, with padding
    masked: int  # of those, the ones in rows that documents share
    predicted: int  # tokens that pass through the head or the adapter
    accumulates: bool  # whether an earlier micro-batch of the step has left its gradients

    @classmethod
    def full(cls, tokens: int, accumulates: bool) -> "Workload":
        return cls(tokens, tokens, 0, tokens, accumulates)


def sample_workloads(
    recipe: Recipe, corpus: Corpus, budget: int, ranks: int, sizes: Sizes, model: Footprint
) -> list[Workload]:
    """The workloads of the run's first micro-batches of `budget` tokens, and that of the longest example."""
    mix = shares(corpus, [source.weight for source in recipe.data.sources])
    sampler = Sampler(mix, recipe.train.batch_tokens, recipe.seed, recipe.train.epochs)
    steps = islice(iter(sampler.next_step, []), recipe.train.steps)
    own_batches = (deal(draws, ranks, budget, padded=False)[0] for draws in steps)
    batches = ((batch, number > 0) for step in own_batches for number, batch in enumerate(step) if batch)
    found = []
    for batch, accumulates in islice(batches, SAMPLE):
        if model.packs:
            found.append(_packed([draw.read() for draw in batch], accumulates, sizes, has_head=bool(model.head_rows)))
        else:
            found.append(_padded([draw.size for draw in batch], accumulates, sizes, recipe.train.packing))
    return [*found, Workload.full(corpus.longest, any(load.accumulates for load in found))]


def _padded(lengths: list[int], accumulates: bool, sizes: Sizes, may_share_rows: bool) -> Workload:
    """An encoder's student that cannot pack reads groups of similar length, or shared rows. Only loading it tells."""
    groups = group_by_length(lengths, sum(lengths))
    positions = sum(sizes.of(len(group)) * sizes.of(lengths[group[0]]) for group in groups)
    if may_share_rows:
        positions = max(positions, sum(batch.tokens.numel() for batch in lay_out(lengths, True, sizes)))
    return Workload(positions, positions, positions, sizes.of(sum(lengths)), accumulates)


def _packed(examples: list[Example], accumulates: bool, sizes: Sizes, has_head: bool) -> Workload:
    documents = [example.inputs if has_head else example.ids for example in examples]
    batches = lay_out([len(ids) for ids in documents], sizes.on_gpu, sizes)
    return Workload(
        tokens=sizes.of(len(shared_beginnings(documents)[1])),
        positions=sum(batch.tokens.numel() for batch in batches),
        masked=sum(batch.tokens.numel() for batch in batches if batch.needs_mask(None)),
        predicted=sizes.of(sum(len(example.trained if has_head else example.ids) for example in examples)),
        accumulates=accumulates,
    )
