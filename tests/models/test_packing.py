import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tiny
from stillhouse.corpus.examples import Example
from stillhouse.models import causal, trainable
from stillhouse.models.kernels import attention, collated, head, layout, losses, norm, packing
from stillhouse.models.kernels.collated import Sizes
from stillhouse.tasks.next_token import NextToken, TokenBatch

CAUSAL = [family for family in tiny.FAMILIES if family not in ("t5", "bert")]


def examples():
    generator = torch.Generator().manual_seed(0)
    found = []
    for length in (23, 14, 14, 11, 3):
        weights = torch.randint(3, (length,), generator=generator) / 2
        weights[0], weights[2] = 0, 1
        found.append(Example(torch.randint(tiny.VOCABULARY, (length,), generator=generator), "", weights))
    found[1].ids[:6], found[3].ids[:9], found[4].ids[:] = found[0].ids[:6], found[0].ids[:9], found[0].ids[:3]
    return found


def test_a_shared_beginning_is_in_the_row_once():
    arguments, places = packing.packed([torch.tensor(ids) for ids in ([5, 6, 7, 8], [5, 6, 9], [6, 7])], False)
    assert arguments["input_ids"].tolist() == [[5, 6, 7, 8, 9, 6, 7]]
    assert arguments["position_ids"].tolist() == [[0, 1, 2, 3, 2, 0, 1]]
    assert arguments["input_ids"][0, places].tolist() == [5, 6, 7, 8, 5, 6, 9, 6, 7]


def test_a_gpu_gets_few_sizes_with_little_padding():
    sizes = {count: Sizes(on_gpu=True).of(count) for count in range(2049, 4097)}
    assert len(set(sizes.values())) == 8
    assert all(count <= size <= 1.125 * count for count, size in sizes.items())
    assert Sizes(on_gpu=True).of(75, most=77) == 77


@given(st.lists(st.integers(1, 60), min_size=1, max_size=30), st.none() | st.integers(1, 20))
def test_on_a_gpu_short_documents_take_one_call_in_which_a_token_reads_only_its_own_past(lengths, window):
    (batch,) = layout.lay_out(lengths, few_calls=True)
    real = batch.tokens >= 0
    assert sorted(batch.tokens[real].tolist()) == list(range(sum(lengths)))
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[batch.tokens]
    distance = batch.tokens[:, :, None] - batch.tokens[:, None]
    expected = (document[:, :, None] == document[:, None]) & real[:, None] & (distance >= 0)
    expected &= distance < (window or sum(lengths))
    allowed = (batch.mask(window, torch.zeros(1))[:, 0] == 0).expand_as(expected)
    assert torch.equal(allowed[real], expected[real])
    assert allowed.any(2).all()  # a padding position that read nothing would be NaN


@pytest.mark.parametrize("mode", ["as on a CPU", "as on a GPU", "checkpointed"])
@pytest.mark.parametrize("family", CAUSAL)
def test_a_batch_equals_its_examples_one_by_one_in_plain_transformers(family, mode, monkeypatch):
    plain, model, batch = tiny.model(family), tiny.model(family), examples()
    expected = [
        F.cross_entropy(plain(e.ids[None]).logits[0, :-1], e.ids[1:], reduction="none") @ e.weights[1:] for e in batch
    ]
    sum(expected).backward()

    monkeypatch.setattr(head, "chunk_tokens", lambda _: 7)
    if mode == "as on a GPU":
        monkeypatch.setattr(collated, "SIZES_IN_AN_OCTAVE", 1)  # so that even these few tokens are padded
        monkeypatch.setattr(layout, "LONG_DOCUMENT", 14)  # so that there is a long one, beside rows with a mask
        monkeypatch.setattr(layout, "ALIGNMENT", 2)
        monkeypatch.setattr(attention, "has_fast_gqa", lambda *_: False)
    module = NextToken(model, lambda batch: losses.cross_entropy(batch.targets))
    causal.check_head(model, causal.head_of(model))
    is_packed = causal.enable_packing(model) is None
    assert is_packed == (family != "qwen3_5_text")
    norm.use_lean_norms(model)
    if mode == "checkpointed":
        trainable.recompute_activations(model)
    output = module.train()(TokenBatch.of(batch, is_packed, Sizes(mode == "as on a GPU")), 8.0)
    output.loss.backward()

    assert output.per_example()[:, 0].tolist() == pytest.approx([loss.item() for loss in expected], rel=1e-5)
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3, msg=name)


@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma2", "gpt2"])
def test_under_bf16_autocast_gradients_are_as_near_the_exact_ones_as_transformers_are(family):
    exact, plain, model, batch = tiny.model(family), tiny.model(family), tiny.model(family), examples()
    for network in (exact, plain):
        for e in batch:
            with torch.autocast("cpu", torch.bfloat16, enabled=network is plain):
                logits = network(e.ids[None]).logits[0, :-1].float()
            (F.cross_entropy(logits, e.ids[1:], reduction="none") @ e.weights[1:]).backward()
    module = NextToken(model, lambda batch: losses.cross_entropy(batch.targets))
    is_packed = causal.enable_packing(model) is None
    norm.use_lean_norms(model)
    if family == "qwen3":
        trainable.recompute_activations(model)
    with torch.autocast("cpu", torch.bfloat16):
        output = module.train()(TokenBatch.of(batch, is_packed))
    output.loss.backward()
    truth, theirs, ours = (torch.cat([p.grad.flatten() for p in one.parameters()]) for one in (exact, plain, model))
    assert (ours - truth).norm() < 1.5 * (theirs - truth).norm()


def test_the_head_sees_only_chunks_of_trained_tokens(monkeypatch):
    seen, logits = [], head.Head.logits
    monkeypatch.setattr(head, "chunk_tokens", lambda _: 7)
    monkeypatch.setattr(head.Head, "logits", lambda self, hidden: seen.append(len(hidden)) or logits(self, hidden))
    NextToken(tiny.model(), lambda batch: losses.cross_entropy(batch.targets))(TokenBatch.of(examples(), packed=False))
    assert max(seen) == 7
    assert sum(seen) == sum(int(example.weights.count_nonzero()) for example in examples())
