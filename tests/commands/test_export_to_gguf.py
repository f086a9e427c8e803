import json
import re
import shlex
import subprocess
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import tiny
from harness import folder_from, posix_only, refusal, run
from llama_cpp import ask, program, serving
from stillhouse.corpus.chat.template import CHATML
from stillhouse.models.to_gguf.sampling import Sampling
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.training import results

SMALL = ("--threads", 1, "--ctx-size", 512, "--parallel", 1, "--no-warmup", "--fit", "off")
SYSTEM = 'Say "hi" to {{ .Prompt }}.\nBe kind.'
WITH_DEFAULTS = (
    "{%- if messages[0]['role'] != 'system' -%}"
    f"{{%- set messages = [{json.dumps({'role': 'system', 'content': SYSTEM})}] + messages -%}}"
    "{%- endif -%}{%- set enable_thinking = False -%}"
    f"{CHATML}"
    "{% if add_generation_prompt and enable_thinking is false %}{{ '<think></think>' }}{% endif %}"
)
CHAT = [
    {"role": "user", "content": "A fox?"},
    {"role": "assistant", "content": "In the snow."},
    {"role": "user", "content": "Paint it."},
]


def ids_of(url, text):
    return ask(f"{url}/tokenize", content=text, add_special=True)["tokens"]


def assert_same_answer(url, folder, ids):
    answer = ask(f"{url}/completion", prompt=ids, n_predict=8, return_tokens=True)["tokens"]  # greedy, as the file says
    ours = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([ids]), max_new_tokens=8)
    assert answer == ours[0, len(ids) :].tolist()


def test_a_lora_with_a_default_system_message_gets_its_own_prompt_and_answer_in_llama_cpp(world):
    Path("mine.jinja").write_text(WITH_DEFAULTS, "utf-8")
    run(world.sft, "data.chat_template=mine.jinja", "model.lora.rank=4", "train.steps=30", "optim.lr=0.03")
    path = folder_from("export", "run", "--gguf", "f16")
    assert path == Path("run/model-f16.gguf")
    words = load_tokenizer(Path("run/model"))
    assert gguf.GGUFReader(path).get_field("tokenizer.chat_template").contents() == words.chat_template
    with serving(path, *SMALL) as url:
        for chat in (CHAT, [{"role": "system", "content": "Be brief."}, *CHAT]):
            ids = words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            assert ids_of(url, ask(f"{url}/apply-template", messages=chat)["prompt"]) == ids
        assert_same_answer(url, "run/model", ids)
    modelfile = Path("run/Modelfile").read_text("utf-8")
    assert "\nFROM ./model-f16.gguf\n" in modelfile
    assert f'\nSYSTEM """{SYSTEM}"""\nPARAMETER stop """<|im_end|>"""\nPARAMETER temperature 0.0\n' in modelfile


def test_a_model_with_our_own_bpe_continues_a_document(world):
    run(world.pretrain, "model.tokenizer=null", "model.bpe_size=300", "data.max_len=64", "train.steps=30")
    printed = run("export", "run", "--gguf", "f16")
    assert "llama-completion -m run/model-f16.gguf" in printed
    assert 'TEMPLATE """{{ .Prompt }}"""' in Path("run/Modelfile").read_text("utf-8")
    text = "Once  upon 1812 naïve 世界 👍\n\n it's the"
    ids = load_tokenizer(Path("run/model"))(text).input_ids
    with serving("run/model-f16.gguf", *SMALL) as url:
        assert ids_of(url, text) == ids
        assert_same_answer(url, "run/model", ids)


def test_a_pretrained_model_gets_no_chat_template_from_its_tokenizer(world):
    run(world.pretrain)
    assert not gguf.GGUFReader(folder_from("export", "run", "--gguf", "q8_0")).get_field("tokenizer.chat_template")


@pytest.mark.parametrize("make_words", [tiny.tokenizer, tiny.byte_fallback_tokenizer])
def test_a_trimmed_vocabulary_gives_the_same_ids(world, make_words):
    student = tiny.save(Path("student"), tiny.model(), make_words())
    run(
        "trim-vocab",
        world.pretrain,
        "model.config=null",
        f"model.name={student}",
        "model.tokenizer=null",
        "--to",
        "trimmed",
        "--size",
        340,
    )
    run(world.pretrain, "model.config=null", "model.name=trimmed", "model.tokenizer=null", "train.steps=30")
    words, text = load_tokenizer(Path("run/model")), "naïve 世界 👍  12\n" + world.prompts.read_text("utf-8")
    assert len(words) == 340
    with serving(folder_from("export", "run", "--gguf", "f16"), *SMALL) as url:
        ids = ids_of(url, text)
        assert ids == words(words.bos_token + text, add_special_tokens=False).input_ids
        assert_same_answer(url, "run/model", ids[:60])


@posix_only
def test_the_lines_that_run_it_can_be_pasted(world):
    run(world.sft, "out=My run")
    lines = run("export", "My run", "--gguf", "q4_0").splitlines()
    assert [shlex.split(line) for line in lines if line.startswith("  ")] == [
        ["llama-cli", "-m", "My run/model-q4_0.gguf", "--temp", "0"],
        ["ollama", "create", "my-run", "-f", "My run/Modelfile"],
        ["ollama", "run", "my-run"],
    ]


@posix_only
def test_the_printed_line_makes_llama_cli_decode_as_the_export_does(world):
    run(world.sft, "train.steps=8", "optim.lr=0.01")
    (line,) = (line for line in run("export", "run", "--gguf", "f16").splitlines() if "llama-cli" in line)
    name, *options = shlex.split(line)
    command = [program(name), *options, "--single-turn", "--threads", "1", "--predict", "12", "--prompt", "A fox?"]
    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, encoding="utf-8")
    words = load_tokenizer(Path("run/model"))
    ids = words.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    ours = AutoModelForCausalLM.from_pretrained("run/model").generate(torch.tensor([ids]), max_new_tokens=12)
    answer = words.decode(ours[0, len(ids) :], skip_special_tokens=True).strip()
    assert len(answer) > 10
    assert answer in printed


def test_a_model_that_samples_gives_llama_cli_its_settings():
    settings = GenerationConfig(do_sample=True, temperature=0.6, top_k=20, top_p=0.9, repetition_penalty=1.1)
    wanted = "--temp 0.6 --top-k 20 --top-p 0.9 --min-p 0 --repeat-penalty 1.1"
    assert Sampling.of(settings).as_options() == wanted.split()


def test_an_export_is_not_taken_for_its_run(world):
    run(world.sft)
    assert "is an exported model; name its run's folder" in refusal("export", "run/model", "--gguf", "q8_0")


def test_only_our_own_files_are_replaced(world):
    run(world.sft, "checkpoint.every=2")
    before = set(Path("run").iterdir())
    path = folder_from("export", "run", "--gguf", "q8_0", "--checkpoint", 2)
    assert path == Path("run/model-step-00000002-q8_0.gguf")
    assert set(Path("run").iterdir()) - before == {path, Path("run/Modelfile")}
    first = path.read_bytes()
    assert folder_from("export", "run", "--gguf", "q8_0", "--checkpoint", 2).read_bytes() == first

    Path("run/Modelfile").write_text("mine")
    assert folder_from("export", "run", "--gguf", "q8_0").read_bytes() != first
    assert Path("run/Modelfile.yours").read_text() == "mine"
    path.write_text("mine")
    assert "will not be replaced" in refusal("export", "run", "--gguf", "q8_0", "--checkpoint", 2)
    assert path.read_text() == "mine"


def test_a_k_quant_comes_from_llama_quantize(world, monkeypatch):
    folder = program("llama-quantize").parent
    run(world.pretrain, "model.config.hidden_size=256", "train.steps=1")
    monkeypatch.setenv("PATH", "")
    assert "llama-quantize, which is not on the PATH" in refusal("export", "run", "--gguf", "q4_k_m")
    monkeypatch.setenv("PATH", str(folder))
    path = folder_from("export", "run", "--gguf", "Q4_K_M")
    assert path == Path("run/model-q4_k_m.gguf")
    assert "Q4_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def test_a_template_that_ollama_would_not_follow_gets_no_modelfile(world):
    Path("mine.jinja").write_text(CHATML.replace("message['role']", "message['role'] ~ loop.index"), "utf-8")
    run(world.sft, "data.chat_template=mine.jinja")
    printed = run("export", "run", "--gguf", "f16")
    assert "ollama run" not in printed
    assert not Path("run/Modelfile").exists()
    assert Path(printed.splitlines()[-1]).is_file()


def test_another_architecture_is_refused_before_its_weights_are_loaded(world, monkeypatch):
    run(world.sft, f"model.name={tiny.save(Path('gpt2'), tiny.model('gpt2'))}")
    monkeypatch.delattr(results, "load_module")
    assert re.search(r"model_type is gpt2.*convert_hf_to_gguf", refusal("export", "run", "--gguf", "f16"))


def test_an_encoder_is_refused(world):
    run(world.distill_hidden)
    assert "--gguf is for a language model" in refusal("export", "run", "--gguf", "f16")


@pytest.mark.parametrize("other", [("--to", "there"), ("--comfyui", "there"), ("--dtype", "bf16")])
def test_options_that_conflict_are_named(other):
    assert other[0] in refusal("export", "run", "--gguf", "f16", *other)
