import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.corpus.batching import deal
from stillhouse.corpus.examples import Subset
from stillhouse.corpus.sampler import Sampler, Share, permute
from stillhouse.targets.pt import INDEX

SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=120)


def share(sizes, tokens=None):
    rows = range(len(sizes))
    return Share(Subset(np.array([(size, size) for size in sizes], INDEX), rows, None), rows, tokens or sum(sizes))


@given(SIZES, st.integers(1, 5), st.integers(40, 200), st.integers(40, 100), st.booleans(), st.integers(0, 99))
def test_each_example_comes_once_an_epoch_on_any_number_of_ranks(sizes, ranks, batch_tokens, budget, padded, seed):
    sampler, seen = Sampler([share(sizes)], batch_tokens, seed, epochs=1), []
    for _ in range(sampler.steps_left()):
        hands = deal(draws := sampler.next_step(), ranks, budget, padded)
        assert 0 < sum(draw.size for draw in draws) <= batch_tokens
        assert len({len(hand) for hand in hands}) == 1
        for batch in (batch for hand in hands for batch in hand if batch):
            assert (len(batch) * batch[0].size if padded else sum(draw.size for draw in batch)) <= budget
            seen += [draw.row for draw in batch]
    assert sorted(seen) == list(range(len(sizes)))
    assert sampler.next_step() == []


@given(st.integers(1, 5000), st.integers(0, 99))
def test_the_order_is_a_permutation(count, seed):
    assert sorted(permute(np.arange(count), count, [seed])) == list(range(count))


@given(SIZES, st.integers(0, 30))
def test_the_state_alone_continues_the_order(sizes, steps):
    one, other = (Sampler([share(sizes)], 64, 0) for _ in range(2))
    for _ in range(steps):
        one.next_step()
    other.load_state_dict(one.state_dict())
    assert [draw.row for draw in one.next_step()] == [draw.row for draw in other.next_step()]


def test_sources_get_their_share_of_tokens():
    sampler = Sampler([share([5] * 10, 3), share([30] * 99, 1)], 256, 0)
    for _ in range(100):
        sampler.next_step()
    assert sampler.tokens_drawn[0] / sum(sampler.tokens_drawn) == pytest.approx(0.75, abs=0.005)
