"""A LoRA also trains the rows of tokens that its base model has never seen."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM

import tiny
from base_models import base_model
from harness import assert_identical, launch_many, run, summary, tensors_in
from stillhouse.corpus.examples import Example
from stillhouse.models.kernels import losses
from stillhouse.models.token_rows import untrained_tokens
from stillhouse.tasks.causal_lm import CausalLm
from stillhouse.tasks.next_token import NextToken, TokenBatch

IDS = torch.tensor([1, 9, 7, 2, 5, 1, 30, 2])
END = 2


def lora_on(world, model, *more):
    tiny.save(Path("base"), model)
    return [world.sft, "model.name=base", "model.lora.rank=4", *more]


def trained_rows(folder):
    names = (name.partition("weight/token_rows.")[2] for name in tensors_in(Path(folder, "checkpoints")))
    return {name.partition("@")[0] for name in names if name}


def test_twins_and_blank_rows_are_untrained_and_others_are_not():
    model = base_model()
    weight = model.get_output_embeddings().weight.data
    weight[3], weight[4] = 0, weight.mean(0)
    assert untrained_tokens(model, [0, 1, 2, 3, 4, 5]) == [1, 2, 3, 4]


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "phi"])
def test_the_rows_get_the_gradient_that_they_have_in_a_fully_trained_model(family):
    whole = tiny.model(family)
    module = NextToken(copy.deepcopy(whole).requires_grad_(False), lambda batch: losses.cross_entropy(batch.targets))
    module.train_rows([1, 2])
    weights = torch.tensor([0, 0, 1, 1, 0, 0.5, 0.5, 2])
    module(TokenBatch.of([Example(IDS, "", weights)], packed=False)).loss.backward()
    (F.cross_entropy(whole(IDS[None, :-1]).logits[0], IDS[1:], reduction="none") * weights[1:]).sum().backward()

    rows = module.token_rows
    for i in (1, 2):
        torch.testing.assert_close(rows.head[str(i)].grad, whole.get_output_embeddings().weight.grad[i])
        if not rows.tied:
            torch.testing.assert_close(rows.embedding[str(i)].grad, whole.get_input_embeddings().weight.grad[i])


@pytest.mark.parametrize("tied", [True, False])
def test_the_merged_model_and_the_adapter_both_learn_to_stop(world, tied):
    Path("a.jsonl").write_text('{"prompt": "Who?", "completion": "A fox."}\n')
    data = ["data.sources=a.jsonl", "data.val_size=0", "data.probes.who=Who?", "log.probe_tokens=20"]
    steps = ["train.steps=60", "train.batch_tokens=128", "optim.lr=2e-2", "train.eval_every=0"]
    output = run(*lora_on(world, base_model(tie_word_embeddings=tied), *data, *steps))
    assert "untrained tokens are trained: <|im_start|> <|im_end|>" in output
    assert summary("run")["val"]["probes"] == {"who": "A fox."}

    merged, base = (AutoModelForCausalLM.from_pretrained(folder) for folder in ("run/model", "base"))
    changed = (merged.lm_head.weight != base.lm_head.weight).any(1)
    assert changed.nonzero().flatten().tolist() == [1, 2]
    chat = [{"role": "user", "content": "Who?"}]
    prompt = tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    answer = merged.generate(prompt, max_new_tokens=20)[0, prompt.shape[1] :]
    assert tiny.tokenizer().decode(answer) == "A fox.<|im_end|>"
    adapted = PeftModel.from_pretrained(base, "run/model/adapter")
    torch.testing.assert_close(adapted(IDS[None]).logits, merged(IDS[None]).logits, atol=1e-4, rtol=1e-4)


def test_a_users_own_token_is_trained_whatever_its_row(world):
    words = tiny.tokenizer()
    words.add_tokens(["<verdict>"], special_tokens=True)
    tiny.save(Path("base"), tiny.model(vocab_size=len(words)), words)
    run(world.sft, "model.name=base", "model.lora.rank=2", "data.own_tokens=<verdict>")
    assert trained_rows("run") == {f"head.{len(words) - 1}"}


def test_a_run_that_began_without_rows_goes_on_and_exports_without_them(world, monkeypatch):
    recipe = lora_on(world, base_model())
    with monkeypatch.context() as as_released:
        as_released.setattr(CausalLm, "initialise", lambda *_: None)
        run(*recipe, "out=unbroken")
        run(*recipe, "out=resumed", "train.stop_at=2")
    run(*recipe, "out=resumed")
    assert trained_rows("resumed") == set()
    assert_identical("unbroken", "resumed")


@pytest.mark.parametrize("config", ["one", "zero2"])
def test_the_rows_resume_exactly(world, config):
    recipe = lora_on(world, base_model(tie_word_embeddings=False), "train.precision=bf16")
    commands = {
        "whole": [*recipe, "out=unbroken"],
        "first half": [*recipe, "out=resumed", "train.stop_at=2"],
        "second half": [*recipe, "out=resumed"],
    }
    launch_many(config, commands)
    assert trained_rows("resumed") == {"head.1", "head.2", "embedding.1", "embedding.2"}
    assert_identical("unbroken", "resumed")
    merged, base = (AutoModelForCausalLM.from_pretrained(folder) for folder in ("resumed/model", "base"))
    assert (merged.lm_head.weight[END] - base.lm_head.weight[END]).abs().max() > 3e-3  # more than bf16 rounds
