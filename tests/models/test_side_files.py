"""A language model's export has what its base model had, as far as that still holds."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from harness import folder_from, run, tensors_in

SIDE_FILES = ("tokenizer.model", "preprocessor_config.json")


def with_side_files(model):
    folder = tiny.save(Path("base"), model)
    for name in SIDE_FILES:
        (folder / name).write_text('{"of": "the base model"}')
    return "model.name=base"


def copied():
    return [name for name in SIDE_FILES if Path("run/model", name).is_file()]


def test_side_files_come_along_and_are_exported_again(world):
    run(world.sft, with_side_files(tiny.model()))
    assert folder_from("export", "run") == Path("run/model")
    assert [Path("run/model", name).read_bytes() for name in SIDE_FILES] == [b'{"of": "the base model"}'] * 2


def test_a_vocabulary_stays_behind_when_the_run_has_another_tokenizer(world):
    tiny.tokenizer(files=("chats.jsonl",)).save_pretrained("other")
    run(world.sft, with_side_files(tiny.model()), "model.tokenizer=other")
    assert copied() == ["preprocessor_config.json"]


def test_the_text_part_of_qwen3_5_promises_neither_pictures_nor_draft_layers(world):
    model = tiny.multimodal()
    model.config.text_config.mtp_num_hidden_layers = 1
    run(world.sft, with_side_files(model))
    assert copied() == ["tokenizer.model"]
    assert "mtp_num_hidden_layers" in Path("base/config.json").read_text("utf-8")
    assert "mtp_num_hidden_layers" not in Path("run/model/config.json").read_text("utf-8")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_routers_bias_stays_in_fp32(world, dtype):
    model, bias = tiny.model("glm4_moe"), torch.linspace(6.9, 7.1, 4)
    for layer in model.model.layers:
        layer.mlp.gate.e_score_correction_bias.copy_(bias)
    run(world.sft, f"model.name={tiny.save(Path('base'), model)}")
    folder = folder_from("export", "run", "--dtype", dtype)
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    whole = {name.partition(":")[2] for name, tensor in tensors_in(folder).items() if tensor.dtype == torch.float32}
    assert whole == {name for name, tensor in loaded.state_dict().items() if tensor.dtype == torch.float32}
    assert loaded.lm_head.weight.element_size() == 2
    assert torch.equal(loaded.model.layers[0].mlp.gate.e_score_correction_bias, bias)
    assert json.loads((folder / "config.json").read_text("utf-8"))["num_nextn_predict_layers"] == 0


def test_a_t5_students_feed_forward_output_stays_in_fp32_in_fp16(world):
    run(world.distill_hidden, f"model.name={tiny.save(Path('t5'), tiny.model('t5'))}")
    stored = tensors_in(folder_from("export", "run", "--dtype", "fp16"))
    whole = {name.split(".")[-2] for name, x in stored.items() if x.dtype == torch.float32 and ":student." in name}
    assert whole == {"wo"}
