"""What Ollama's importer and transformers 4 read of an export."""

import json
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer

import tiny
from harness import run

PLAIN = {"rope_type": "default", "rope_theta": 123456.0}
SCALED = {"rope_type": "linear", "rope_theta": 123456.0, "factor": 2.0}


def export(world, *overrides):
    run(world.sft, "train.steps=1", *overrides)
    return Path("run/model")


def trim(world, *overrides):
    run("trim-vocab", world.sft, "--to", "trimmed", *overrides)
    return Path("trimmed")


@pytest.mark.parametrize("write", [export, trim])
@pytest.mark.parametrize("rope", [PLAIN, SCALED])
def test_the_rope_settings_are_under_both_the_new_and_the_older_keys(world, write, rope):
    tiny.save(Path("base"), tiny.model(rope_parameters=dict(rope)))
    folder = write(world, "model.name=base")
    config = json.loads((folder / "config.json").read_text("utf-8"))
    assert config["rope_theta"] == 123456.0
    assert config.get("rope_scaling") == (SCALED if rope is SCALED else None)
    assert AutoConfig.from_pretrained(folder).rope_parameters == rope


def test_a_model_that_is_trained_again_has_only_its_new_template(world):
    export(world).rename("first")
    template = "{% for m in messages %}é{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}éassistant:{% endif %}"
    Path("mine.jinja").write_text(template, "utf-8")
    run(world.sft, "train.steps=1", "model.name=first", "data.chat_template=mine.jinja", "out=second")
    assert json.loads(Path("second/model/tokenizer_config.json").read_text("utf-8"))["chat_template"] == template
    assert AutoTokenizer.from_pretrained("second/model").chat_template == template
