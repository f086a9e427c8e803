"""Every back end takes the steps that plain PyTorch takes, and reports what a float64 calculation gives."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from harness import column, launch_many, log, metrics, summary
from stillhouse.corpus.batching import deal
from stillhouse.corpus.examples import read_all
from stillhouse.corpus.sampler import Sampler, shares
from stillhouse.stages.tokens import prepare_tokens
from stillhouse.tasks.lookup import load_recipe

RATES = [1.5e-3, 3e-3, 3e-3, 3e-3, 2e-3, 1e-3]  # two steps of warm-up, and three of decay
SETTINGS = ["train.steps=6", "optim.decay_steps=3", "optim.eps=1e-5", "optim.weight_decay=0.1", "log.every=1"]
MICRO_BATCH = {"one": 100, "ddp2": 64, "zero2": 512, "zero2_resident": 90}
BATCH = {"several": 400, "lone": 128}  # most steps of 128 tokens hold one example, so that a rank has none


def summed_loss(model, examples):
    losses = (
        F.cross_entropy(model(e.ids[None]).logits[0, :-1], e.ids[1:], reduction="none") @ e.weights[1:]
        for e in examples
    )
    return sum(losses), sum(float(example.weights.sum()) for example in examples)


def figures(gradients):
    flat = torch.cat([gradient.flatten() for gradient in gradients]).double()
    return {
        "grad_norm": flat.norm().item(),
        "grad_mean": flat.abs().mean().item(),
        "grad_std": flat.std(correction=0).item(),
        "grad_dead_pct": 100 * (flat.abs() < 1e-8).double().mean().item(),
    }


def plain_pytorch(world, batch_tokens):
    corpus = prepare_tokens(load_recipe(world.sft)).corpus
    sampler, model = Sampler(shares(corpus, []), batch_tokens, 0), AutoModelForCausalLM.from_pretrained(world.student)
    parameters, block = list(model.parameters()), list(model.model.layers[1].parameters())
    groups = [
        {"params": [p for p in parameters if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer, rows = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5), []
    for lr in RATES:
        draws, row = sampler.next_step(), {}
        for rank, batches in enumerate(deal(draws, 2, 512, False)):
            if examples := [draw.read() for draw in batches[0]]:
                loss, weight = summed_loss(model, examples)
                own = {"loss": loss.item() / weight} | figures(torch.autograd.grad(loss / weight, parameters))
                row |= {f"rank{rank}/{name}": value for name, value in own.items()}
        loss, weight = summed_loss(model, [draw.read() for draw in draws])
        (loss / weight).backward()
        row |= {"loss": loss.item() / weight, "tokens": sum(draw.size for draw in draws)} | figures(
            p.grad for p in parameters
        )
        row["layer/model.model.layers.1/grad_norm"] = figures(p.grad for p in block)["grad_norm"]
        row["clipped"] = int(torch.nn.utils.clip_grad_norm_(parameters, 1.0) > 1)
        before = torch.nn.utils.parameters_to_vector(block).detach()
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        row["layer/model.model.layers.1/update_ratio"] = (
            (torch.nn.utils.parameters_to_vector(block) - before).norm() / before.norm()
        ).item()
        rows.append(row)
    loss, weight = summed_loss(model, read_all(corpus.splits["val"]))
    return model, rows, loss.item() / weight


@pytest.fixture(scope="module")
def expected(world):
    return {case: plain_pytorch(world, tokens) for case, tokens in BATCH.items()}


@pytest.fixture(scope="module")
def runs(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("steps")
    for config, micro_batch in MICRO_BATCH.items():
        micro = f"train.micro_batch_tokens={micro_batch}"
        commands = {
            case: [world.sft, *SETTINGS, f"train.batch_tokens={tokens}", micro] for case, tokens in BATCH.items()
        }
        commands["uncut"] = [*commands["several"], "train.micro_batch_tokens=512"]
        commands["fp16"] = [*commands["several"], "train.precision=fp16", "train.loss_scale=1024"]
        commands["adapter"] = [world.distill_hidden, *SETTINGS, "adapter.dropout=0", micro]
        commands["logits"] = [world.distill_logits, *SETTINGS, "model.lora.rank=2", micro]
        launch_many(config, {case: [*command, f"out={config}/{case}"] for case, command in commands.items()}, folder)
    return folder


@pytest.mark.parametrize("case", BATCH)
@pytest.mark.parametrize("config", MICRO_BATCH)
def test_losses_statistics_and_weights_are_plain_pytorchs(runs, expected, config, case):
    model, rows, val_loss = expected[case]
    steps = [row for row in log(runs / config / case) if "loss" in row]
    for found, wanted in zip(steps, rows, strict=True):
        whole = {name: value for name, value in wanted.items() if not name.startswith("rank")}
        assert found["grad_dead_pct"] == pytest.approx(whole.pop("grad_dead_pct"), abs=0.02)
        assert {name: found[name] for name in whole} == pytest.approx(whole, rel=1e-4)
    assert column(runs / config / case, "lr") == pytest.approx(RATES)
    assert summary(runs / config / case)["val"]["loss"] == pytest.approx(val_loss, rel=1e-5)
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(runs / config / case / "model").state_dict(),
        model.state_dict(),
        atol=2e-6,
        rtol=1e-5,
    )
    assert any(row["clipped"] for row in rows)
    assert (1 in column(runs / config / case, "examples")) == (case == "lone")


@pytest.mark.parametrize("config", ["ddp2", "zero2"])
def test_each_rank_reports_its_own_gradient_on_its_own_data(runs, expected, config):
    steps = [row for row in log(runs / config / "uncut") if "loss" in row]
    for found, wanted in zip(steps, expected["several"][1], strict=True):
        own = {name: value for name, value in wanted.items() if name.startswith("rank")}
        assert len(own) == 10
        for name, value in own.items():
            assert found[name] == pytest.approx(value, rel=1e-4, abs=0.02 * ("dead" in name)), name
        assert found["rank0/tokens"] + found["rank1/tokens"] == found["tokens"]
        assert min(found["rank1/compute_ms"], found["rank1/peak_memory_mib"]) > 0


@pytest.mark.parametrize("config", MICRO_BATCH)
def test_fp16_statistics_are_unscaled(runs, expected, config):
    for found, wanted in zip(metrics(runs / config / "fp16"), expected["several"][1], strict=True):
        assert found["loss_scale"] == 1024
        for name in ("loss", "grad_norm", "grad_mean", "grad_std"):
            assert found[name] == pytest.approx(wanted[name], rel=0.02)


@pytest.mark.parametrize("case", ["adapter", "logits"])
@pytest.mark.parametrize("config", ["ddp2", "zero2"])
def test_distillation_follows_one_curve_on_every_back_end(runs, config, case):
    for name in ("loss", "grad_norm", "tokens"):
        assert column(runs / config / case, name) == pytest.approx(column(runs / "one" / case, name), rel=1e-4)
    assert summary(runs / config / case)["val"]["loss"] == pytest.approx(
        summary(runs / "one" / case)["val"]["loss"], rel=1e-4
    )
