"""What a micro-batch really holds, found by packing some of the run's own."""

from dataclasses import dataclass
from itertools import islice

from stillhouse.corpus.batching import deal, group_by_length
from stillhouse.corpus.examples import Corpus, Example
from stillhouse.corpus.sampler import Sampler, shares
from stillhouse.models.kernels.collated import Sizes
from stillhouse.models.kernels.layout import lay_out
from stillhouse.models.kernels.packing import shared_beginnings
from stillhouse.recipe.roles import PROMPTS
from stillhouse.recipe.schema import Recipe

SAMPLE = 12  # micro-batches


@dataclass(frozen=True)
class Workload:
    tokens: int  # that pass through the layers; a shared beginning counts once
    positions: int  # that attention reads, with padding
    masked: int  # of those, the ones in rows that documents share
    predicted: int  # tokens that pass through the head
    accumulates: bool  # whether an earlier micro-batch of the step has left its gradients

    @classmethod
    def full(cls, tokens: int, accumulates: bool) -> "Workload":
        return cls(tokens, tokens, 0, tokens, accumulates)


def sample_workloads(recipe: Recipe, corpus: Corpus, budget: int, ranks: int, on_gpu: bool) -> list[Workload]:
    """The workloads of the run's first micro-batches of `budget` tokens, and that of the longest example."""
    mix = shares(corpus, [source.weight for source in recipe.data.sources])
    sampler = Sampler(mix, recipe.train.batch_tokens, recipe.seed, recipe.train.epochs)
    steps = islice(iter(sampler.next_step, []), recipe.train.steps)
    own_batches = (deal(draws, ranks, budget, padded=False)[0] for draws in steps)
    batches = ((batch, number > 0) for step in own_batches for number, batch in enumerate(step) if batch)
    found = []
    for batch, accumulates in islice(batches, SAMPLE):
        if recipe.data_kind == PROMPTS:
            found.append(_padded([draw.size for draw in batch], accumulates))
        else:
            found.append(_packed([draw.read() for draw in batch], accumulates, on_gpu))
    return [*found, Workload.full(corpus.longest, any(load.accumulates for load in found))]


def _padded(lengths: list[int], accumulates: bool) -> Workload:
    """An encoder's student reads prompts in padded groups of similar length."""
    positions = sum(len(group) * lengths[group[0]] for group in group_by_length(lengths, sum(lengths)))
    return Workload(positions, positions, positions, 0, accumulates)


def _packed(examples: list[Example], accumulates: bool, on_gpu: bool) -> Workload:
    documents = [example.inputs for example in examples]
    batches = lay_out([len(ids) for ids in documents], on_gpu, Sizes(on_gpu))
    return Workload(
        tokens=Sizes(on_gpu).of(len(shared_beginnings(documents)[1])),
        positions=sum(batch.tokens.numel() for batch in batches),
        masked=sum(batch.tokens.numel() for batch in batches if batch.needs_mask(None)),
        predicted=sum(len(example.trained) for example in examples),
        accumulates=accumulates,
    )
