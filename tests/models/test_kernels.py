"""What we compute ourselves for speed or memory, against the libraries' own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import Llama4ForCausalLM, Llama4TextConfig

import tiny
from stillhouse.models import trainable
from stillhouse.models.kernels import cpu_attention, head, losses, norm
from stillhouse.recipe.model import Lora


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


@pytest.mark.parametrize("offset", [1, 30], ids=["usual scores", "scores in the thousands"])
@pytest.mark.parametrize(("length", "key_heads"), [(1, 2), (15, 2), (16, 6), (17, 2), (45, 2)])
def test_cpu_attention_is_as_exact_as_sdpa(length, key_heads, offset, monkeypatch):
    monkeypatch.setattr(cpu_attention, "BLOCK", 16)
    torch.manual_seed(0)
    query, key, value, grad = (torch.randn(2, length, n, 24).transpose(1, 2) * 2 for n in (6, key_heads, key_heads, 6))
    query[..., :12] = key[..., :12] = offset

    def results(attend, dtype):
        inputs = [x.bfloat16().to(dtype).requires_grad_() for x in (query, key, value)]
        out = attend(*inputs, scale=0.3)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad.bfloat16().to(dtype))]

    def sdpa(*inputs, scale):
        return F.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale, enable_gqa=True)

    ours, theirs = results(cpu_attention.causal_attention, torch.bfloat16), results(sdpa, torch.bfloat16)
    for found, usual, exact in zip(ours, theirs, results(sdpa, torch.float64), strict=True):
        assert (found - exact).norm() <= 2 * (usual - exact).norm() + 0.01


def test_cpu_attention_leaves_strided_channels_to_sdpa():
    x = torch.ones(1, 2, 8, 8, dtype=torch.bfloat16)
    assert cpu_attention.takes(x, x, x)
    assert not cpu_attention.takes(x, x.mT, x)


@pytest.mark.parametrize(("family", "count"), [("llama", 5), ("qwen3", 9), ("gemma2", 0), ("qwen3_5_text", 0)])
def test_only_plain_rms_norms_are_replaced_and_their_weights_keep_their_names(family, count):
    model = tiny.model(family)
    before = dict(model.named_parameters())
    norm.use_lean_norms(model)
    assert sum(isinstance(module, norm.LeanNorm) for module in model.modules()) == count
    assert [(name, id(p)) for name, p in model.named_parameters()] == [(name, id(p)) for name, p in before.items()]


def test_a_norm_that_centres_is_left_alone():
    from transformers.models.cohere.modeling_cohere import CohereLayerNorm

    model = torch.nn.Sequential(CohereLayerNorm(16))
    norm.use_lean_norms(model)
    assert isinstance(model[0], CohereLayerNorm)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 1e-3), (torch.bfloat16, 5e-3)])
def test_the_lean_norm_equals_torchs_on_values_whose_squares_overflow_fp16(dtype, tolerance):
    torch.manual_seed(0)
    x, weight, grad = (torch.randn(shape).to(dtype) for shape in ((2, 5, 16), (16,), (2, 5, 16)))
    x[0, 0, 3] = 28_000
    ours = [x.requires_grad_(), torch.nn.Parameter(weight)]
    exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    found, expected = norm.LeanNorm(ours[1], 0.1)(x), F.rms_norm(exact[0], [16], exact[1], 0.1)
    found.backward(grad)
    expected.backward(grad.double())
    assert found.dtype == dtype
    assert error(found.detach(), expected.detach()) < tolerance
    assert max(error(one.grad, other.grad) for one, other in zip(ours, exact, strict=True)) < tolerance


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_lora_layers_equal_pefts(family):
    dropout = 0 if family == "qwen3_moe" else 0.2  # peft has none for stacked experts
    ours = tiny.model(family)
    settings = LoraConfig(r=4, lora_alpha=12, lora_dropout=dropout, target_modules="all-linear", task_type="CAUSAL_LM")
    theirs = get_peft_model(copy.deepcopy(ours), settings).get_base_model()
    trainable.add_lora(ours, Lora(rank=4, alpha=12, dropout=dropout))
    gradients, ids = [], torch.arange(24).view(2, 12)
    for model in (ours, theirs):
        torch.manual_seed(0)
        trained = [torch.nn.init.normal_(p, std=0.1) for p in model.parameters() if p.requires_grad]
        gradients.append(torch.autograd.grad(model.train()(ids, labels=ids).loss, trained))
    torch.testing.assert_close(*gradients)


def test_a_lora_obeys_pefts_switches():
    model, ids = tiny.model(), torch.arange(12)[None]
    base = model(ids).logits
    wrapper = trainable.add_lora(model, Lora(rank=4))
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        torch.nn.init.normal_(parameter, std=0.1)
    adapted = model(ids).logits
    assert not torch.allclose(adapted, base, atol=1e-2)
    with wrapper.disable_adapter():
        torch.testing.assert_close(model(ids).logits, base)
    wrapper.merge_adapter()
    torch.testing.assert_close(model(ids).logits, adapted, atol=1e-4, rtol=1e-4)


def test_a_lora_leaves_out_routers_that_are_linear_layers():
    settings = tiny.COMMON | tiny.DECODER | {"intermediate_size_mlp": 48, "num_local_experts": 2}
    model, ids = Llama4ForCausalLM(Llama4TextConfig(**settings)).eval(), torch.arange(12)[None]
    before = model(ids).logits
    trainable.add_lora(model, Lora(rank=4))
    torch.testing.assert_close(model(ids).logits, before)


def test_under_autocast_the_heads_gradient_adds_up_over_chunks_and_slices(monkeypatch):
    monkeypatch.setattr(head, "chunk_tokens", lambda _: 7)
    monkeypatch.setattr(head, "CPU_SLICE", 16 * 30)
    torch.manual_seed(0)
    hidden, weight = torch.randn(20, 16), (torch.randn(100, 16) / 4).requires_grad_()
    targets = torch.randint(100, (20,))
    with torch.autocast("cpu", torch.bfloat16):
        loss, _ = head.chunked_loss(hidden, head.Head(weight), torch.ones(20), losses.cross_entropy(targets), 1.0)
    expected = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    assert error(*(torch.autograd.grad(total, weight)[0] for total in (loss, expected))) < 0.01
