"""A run keeps its small inputs, and verifies the others when it uses them."""

import io
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import tiny
from harness import folder_from, inspected, refusal, run, summary, tensors_in
from stillhouse import console, load_encoder
from stillhouse.corpus.readers.records import Reader
from stillhouse.engine.checkpoints import SMALL_INPUTS
from stillhouse.files.storage import MANIFEST, seal
from stillhouse.stages import targets
from stillhouse.targets.teacher import Teacher
from stillhouse.training.loop import Loop


def vocabulary(folder):
    return AutoTokenizer.from_pretrained(folder).get_vocab()


def before_each(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: (action() and None) or original(*given, **named))


@pytest.fixture
def own_bpe(world):
    """The command of a finished run with a tokenizer of its own, whose text has grown since."""
    shutil.copy(world.text, "text.txt")
    recipe = [world.pretrain, "model.tokenizer=null", "model.bpe_size=400", "data.sources=text.txt", "cache_dir=cache"]
    run(*recipe)
    Path("text.txt").write_text(world.text.read_text("utf-8") + world.prompts.read_text("utf-8") * 3, "utf-8")
    return recipe


def as_released(run_folder):
    for checkpoint in Path(run_folder, "checkpoints").iterdir():
        shutil.rmtree(checkpoint / SMALL_INPUTS)
        (checkpoint / MANIFEST).unlink()
        seal(checkpoint)


@pytest.mark.parametrize("released", [False, True])
def test_a_trained_tokenizer_outlives_changes_to_its_text(own_bpe, released):
    first = vocabulary("run/model")
    if released:
        as_released("run")
    assert vocabulary(folder_from("export", "run", "--to", "again")) == first
    assert "do not compare" in run("eval", "run")
    run(*own_bpe, "train.steps=8", "checkpoint.allow_changes=true")
    assert vocabulary("run/model") == first
    assert len(list(Path("cache").glob("bpe-*"))) == 1


def test_a_released_run_that_has_lost_its_tokenizer_is_refused_a_new_one(own_bpe):
    as_released("run")
    shutil.rmtree("cache")
    for command in (["export", "run"], ["eval", "run"], [*own_bpe, "train.steps=8", "checkpoint.allow_changes=true"]):
        assert "did not keep its tokenizer" in refusal(*command)


@pytest.mark.parametrize("task", ["distill_hidden", "distill_logits", "sft", "pretrain"])
def test_an_export_needs_neither_sources_nor_teacher_nor_cache_nor_tokenizer(world, task):
    shutil.copytree(world.student, "student")
    shutil.copytree(world.teacher, "inputs/teacher")
    source = shutil.copy({"distill_hidden": world.prompts, "pretrain": world.text}.get(task, world.chats), "inputs")
    Path("inputs/mine.jinja").write_text(tiny.CHATML + "{# mine #}")
    settings = {
        "distill_hidden": ["teacher.name=inputs/teacher", "model.name=student"],
        "distill_logits": ["teacher.name=inputs/teacher", "model.name=student"],
        "sft": ["model.name=student", "data.chat_template=inputs/mine.jinja"],
        "pretrain": ["model.tokenizer=inputs/teacher"],
    }
    run(getattr(world, task), f"data.sources={source}", "cache_dir=inputs/cache", *settings[task])
    shutil.rmtree("inputs")
    tiny.tokenizer("changed", files=("text.txt",)).save_pretrained("student")
    Path("student/generation_config.json").write_text('{"max_length": 7}')

    again = folder_from("export", "run", "--to", "again")
    for file in Path("run/model").rglob("*"):
        if file.is_file() and file.name not in ("tokenizer_config.json", MANIFEST):
            assert (again / file.relative_to("run/model")).read_bytes() == file.read_bytes(), file
    if task == "distill_hidden":
        torch.testing.assert_close(load_encoder(again).encode("a fox"), load_encoder("run").encode("a fox"))
    else:
        assert AutoTokenizer.from_pretrained(again).eos_token == "<|im_end|>"


def test_a_lora_is_not_merged_onto_a_model_that_was_replaced_during_the_run(world, monkeypatch):
    shutil.copytree(world.student, "base")
    recipe = [world.sft, "model.name=base", "model.lora.rank=2"]
    with monkeypatch.context() as patches:
        before_each(patches, Loop, "run", lambda: tiny.model(seed=5).save_pretrained("base"))
        assert "base is not the model that this run started from" in refusal(*recipe)
    assert not Path("run/model").exists()
    shutil.copytree(world.student, "base", dirs_exist_ok=True)
    run(*recipe)
    assert summary("run")["finished"]


@pytest.mark.parametrize("task", ["distill_hidden", "sft", "pretrain"])
def test_data_that_is_edited_between_hashing_and_reading_is_not_stored(world, task, monkeypatch):
    source = Path(shutil.copy({"distill_hidden": world.prompts, "pretrain": world.text}.get(task, world.chats), "."))
    recipe, original = [getattr(world, task), f"data.sources={source}"], source.read_text("utf-8")
    with monkeypatch.context() as patches:
        before_each(patches, Reader, "read", lambda: source.write_text(original.replace("the", "one"), "utf-8"))
        assert f"{source} changed while it was being read" in refusal("prepare", *recipe, "cache_dir=cache")
    source.write_text(original, "utf-8")
    found, expected = ([row["ids"] for row in inspected(*recipe, f"cache_dir={name}")] for name in ("cache", "clean"))
    assert found == expected


@pytest.mark.parametrize("what", ["sources", "teacher"])
def test_targets_are_not_stored_under_the_fingerprint_of_other_inputs(world, what, monkeypatch):
    shutil.copytree(world.teacher, "teacher")
    shutil.copy(world.prompts, "p.txt")
    if what == "sources":
        before_each(monkeypatch, targets, "check_ids", lambda: Path("p.txt").write_text("another\nprompt\n"))
    else:
        before_each(monkeypatch, Teacher, "_load", lambda: tiny.model(seed=5).save_pretrained("teacher"))
    assert "changed while" in refusal(
        "cache", world.distill_hidden, "teacher.name=teacher", "data.sources=p.txt", "cache_dir=cache"
    )
    assert not list(Path("cache").glob("targets-*/*.json"))


def test_a_moved_chat_template_resumes_and_a_changed_one_does_not(world):
    for name in ("first", "moved"):
        Path(f"{name}.jinja").write_text(tiny.CHATML)
    run(world.sft, "data.chat_template=first.jinja", "train.stop_at=2")
    Path("changed.jinja").write_text("Hello " + tiny.CHATML)
    assert "data.chat_template: first.jinja -> changed.jinja" in refusal(world.sft, "data.chat_template=changed.jinja")
    assert "Resuming" in run(world.sft, "data.chat_template=moved.jinja")


@pytest.fixture
def four_bit(world):
    tiny.save(Path("whole"), tiny.model(hidden_size=64, intermediate_size=64, head_dim=16))
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    tiny.save(Path("bnb4"), AutoModelForCausalLM.from_pretrained("whole", quantization_config=bits, device_map="cpu"))
    return "model.name=bnb4"


def test_a_lora_on_weights_that_are_stored_in_4_bits_is_exported_as_an_adapter(world, four_bit):
    output, names = run(world.sft, four_bit, "model.lora.rank=4"), {}
    exec(output.partition("To use it:")[2], names)
    assert names["model"].base_model.model.model.layers[0].mlp.up_proj.lora_B["default"].weight.any()
    torch.testing.assert_close(tensors_in(folder_from("export", "run", "--to", "again")), tensors_in("run/model"))


def test_chat_puts_such_an_adapter_on_its_4_bit_model(world, four_bit, monkeypatch):
    output, names = run(world.sft, four_bit, "model.lora.rank=4", "train.steps=20", "optim.lr=0.05"), {}
    exec(output.partition("To use it:")[2], names)
    words, model = AutoTokenizer.from_pretrained("run/model"), names["model"]
    question = [{"role": "user", "content": "Why?"}]
    inputs = words.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")

    def answer():
        written = model.generate(**inputs, max_new_tokens=6, tokenizer=words)[0, inputs["input_ids"].shape[1] :]
        return console.printable(words.decode(written, skip_special_tokens=True)) + "\n"

    with model.disable_adapter():
        untrained = answer()
    monkeypatch.setattr("sys.stdin", io.StringIO("Why?"))
    assert run("chat", "run", "--max-tokens", 6) == answer() != untrained


def test_what_cannot_be_exported_is_refused_before_the_first_step(world, four_bit):
    assert "add model.lora" in refusal(world.sft, four_bit)
    assert "already quantized" in refusal(world.distill_hidden, four_bit, "cache_dir=cache")
    assert not list(Path().glob("*/targets-*"))


def test_weights_that_transformers_expands_as_it_loads_them_are_trained_whole(world):
    config = json.loads((shutil.copytree(world.student, Path("fp8")) / "config.json").read_text("utf-8"))
    Path("fp8/config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "fp8", "dequantize": True}})
    )
    run(world.sft, "model.name=fp8")
    assert Path("run/model/model.safetensors").exists()


def test_malformed_generation_settings_stop_nothing(world):
    shutil.copytree(world.student, "base")
    Path("base/generation_config.json").write_text("{")
    run(world.sft, "model.name=base")
    assert summary("run")["finished"]


def test_generation_settings_that_transformers_would_not_save_are_exported(world):
    shutil.copytree(world.student, "base")
    Path("base/generation_config.json").write_text('{"min_p": 0.1, "length_penalty": 2.0}')
    run(world.sft, "model.name=base")
    assert json.loads(Path("run/model/generation_config.json").read_text("utf-8"))["min_p"] == 0.1


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("distill_logits", ["model.name=short"], "reads at most 16"),
        ("distill_logits", ["model.name=narrow"], "beyond the 300 rows"),
        ("distill_logits", ["model.name=weightless"], "no complete set of weights"),
        ("distill_logits", ["model.lora.targets=vproj"], "the model has no vproj"),
        ("distill_logits", ["model.lora.targets=lm_head"], "more than a linear head"),
        ("distill_logits", ["train.batch_tokens=64"], "less than data.max_len"),
        ("distill_hidden", ["model.name=weightless"], "no complete set of weights"),
        ("distill_hidden", ["model.lora.targets=vproj"], "the model has no vproj"),
        ("distill_hidden", ["adapter.train_student=true", "adapter.cache_features=true"], "needs a frozen"),
        ("distill_hidden", ["train.max_memory=1KB"], "training needs about"),
    ],
)
def test_a_check_that_needs_no_teacher_comes_before_it(world, monkeypatch, task, settings, message):
    tiny.save(Path("short"), tiny.model(max_position_embeddings=16))
    tiny.save(Path("narrow"), tiny.model(vocab_size=300))
    shutil.copytree(world.student, "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(Teacher, "__init__", Mock(side_effect=AssertionError("the teacher was loaded")))
    assert message in refusal(getattr(world, task), "cache_dir=cache", *settings)
