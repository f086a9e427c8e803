import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import tiny
from harness import column, folder_from, inspected, refusal, run, summary, tensors_in

IDS = torch.arange(5, 20)[None]


@pytest.mark.parametrize("specials", [("<|endoftext|>", "<|im_start|>", "<|im_end|>"), ("<s>", "<pad>", "</s>")])
def test_the_export_answers_and_stops_on_its_end_marker(world, specials):
    tiny.save(Path("base"), tiny.model(), tiny.tokenizer(None, specials=specials))
    Path("a.jsonl").write_text('{"prompt": "Who?", "completion": "A fox."}\n')
    output = run(
        world.sft,
        "model.name=base",
        "data.sources=a.jsonl",
        "data.val_size=0",
        "data.probes.who=Who?",
        "train.steps=50",
        "train.batch_tokens=128",
        "optim.lr=1e-2",
        "log.probe_tokens=40",
        "train.eval_every=0",
    )
    assert summary("run")["val"]["probes"] == {"who": "A fox."}

    model, words = AutoModelForCausalLM.from_pretrained("run/model"), AutoTokenizer.from_pretrained("run/model")
    ids = words.apply_chat_template(
        [{"role": "user", "content": "Who?"}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    assert (
        words.decode(model.generate(ids, max_new_tokens=40, tokenizer=words)[0, ids.shape[1] :]) == "A fox.<|im_end|>"
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "Steps: 50" in Path("run/model/README.md").read_text("utf-8")
    exec(output.partition("To use it:")[2])


@pytest.mark.parametrize(
    "more", [["train.precision=bf16"], ["model.quantize=4bit", "optim.name=adamw_8bit"]], ids=["bf16", "4bit"]
)
def test_a_lora_is_merged_onto_the_exact_weights_and_also_kept(world, more):
    run(world.sft, "model.lora.rank=2", *more)
    merged = AutoModelForCausalLM.from_pretrained("run/model")
    base = AutoModelForCausalLM.from_pretrained(world.student)
    assert torch.equal(merged.lm_head.weight, base.lm_head.weight)
    assert not torch.allclose(merged(IDS).logits, base(IDS).logits, atol=1e-2)
    torch.testing.assert_close(
        merged(IDS).logits, PeftModel.from_pretrained(base, "run/model/adapter")(IDS).logits, atol=1e-5, rtol=1e-4
    )
    assert all("lora" in name for name in tensors_in("run/checkpoints"))


def test_a_model_that_leaks_gets_padded_batches_and_says_so(world):
    tiny.save(Path("hybrid"), tiny.multimodal())
    assert "length-grouped padded batches" in run(world.sft, "model.name=hybrid")
    assert summary("run")["val"]["loss"] < summary("run")["val_at_start"]["loss"]


def test_eval_and_export_work_from_any_checkpoint_and_any_directory(world, monkeypatch):
    Path("a.jsonl").write_text(world.chats.read_text("utf-8"), "utf-8")
    recipe = [world.sft, "data.sources=a.jsonl", "checkpoint.every=2", "optim.schedule=constant"]
    run(*recipe)
    run(*recipe, "out=short", "train.steps=2")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert (
        json.loads(folder_from("eval", "../run", "--checkpoint", 2).read_text("utf-8"))["val"]
        == summary("../short")["val"]
    )
    torch.testing.assert_close(
        tensors_in(folder_from("export", "../run/checkpoints/step-00000002")),
        tensors_in("../short/model"),
        atol=0,
        rtol=0,
    )
    assert "warning" not in run("eval", "../run")
    assert "it has step-00000002, step-00000004" in refusal("export", "../run", "--checkpoint", 3)
    assert "not the model that this run started from" in refusal("export", "../run", f"model.name={world.with_dropout}")


def test_pretraining_validates_on_every_token_and_continues_from_its_export(world):
    run(world.pretrain)
    model = AutoModelForCausalLM.from_pretrained("run/model")
    windows = [torch.tensor(example["ids"]) for example in inspected(world.pretrain) if "val.bin" in example["source"]]
    nats = sum(F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="sum").item() for ids in windows)
    targets = torch.cat([ids[1:] for ids in windows])
    val = summary("run")["val"]
    assert val["loss"] == pytest.approx(nats / len(targets))
    assert val["bits_per_byte"] == pytest.approx(
        nats / math.log(2) / len(tiny.tokenizer().decode(targets, skip_special_tokens=True).encode())
    )

    run(world.pretrain, "model={name: run/model}", "out=further")
    assert summary("further")["val_at_start"]["loss"] == pytest.approx(val["loss"])


def test_epochs_end_with_a_short_step_and_repeat_nothing(world):
    run(world.sft, "train.epochs=2", "data.val_size=0")
    assert sum(column("run", "tokens")) == 2 * sum(
        len(example["ids"]) for example in inspected(world.sft, "data.val_size=0")
    )


@pytest.mark.parametrize("tokenizer", [[], ["model.tokenizer=null", "model.bpe_size=400"]], ids=["given", "own"])
def test_the_printed_lines_begin_a_text_as_training_did(world, tokenizer):
    names = {}
    exec(run(world.pretrain, *tokenizer).partition("To use it:")[2], names)
    words = names["tokenizer"]
    assert words.bos_token
    assert words.decode(names["ids"]) == words.bos_token + "Once"


def test_our_own_bpe_adds_its_bos_in_transformers_and_in_ollama(world):
    run(world.pretrain, "model.tokenizer=null", "model.bpe_size=400")
    words = AutoTokenizer.from_pretrained("run/model")
    assert words.decode(words("Once").input_ids) == "<|bos|>Once"
    assert json.loads(Path("run/model/tokenizer_config.json").read_text("utf-8"))["add_bos_token"] is True
