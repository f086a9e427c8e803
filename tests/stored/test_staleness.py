"""What is present is verified, and what is absent must be what the cache recorded."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import diffusers
import huggingface_hub
import peft
import pytest
import torch
import transformers

import tiny
import tiny_pipelines
from harness import assert_identical, folder_from, inspected, refusal, run, tensors_in
from stillhouse import TargetCache, UserError
from stillhouse.corpus import prompts
from stillhouse.corpus.readers import hub
from stillhouse.corpus.text import spool
from stillhouse.migrations import records
from stillhouse.targets.meta import write_checked
from stillhouse.targets.teacher import Teacher

FIRST_FORMAT = Path(__file__).parents[1] / "format_v1"
SCALING = """import transformers
class Own(transformers.LlamaModel):
    def __init__(self, config):
        super().__init__(config)
        self.norm.register_forward_hook(lambda _, __, y: y * {})
"""


def lines(file, word, count=8):
    records = ({"prompt": f"{word} number {i}", "completion": f"It is {i}."} for i in range(count))
    Path(file).write_text("\n".join(map(json.dumps, records)))


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text("utf-8")) | changes), "utf-8")


def put_adapter(folder, seed):
    torch.manual_seed(seed)
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    peft.get_peft_model(base, settings).save_pretrained(folder)


def put_code(folder, factor):
    Path(folder, "own.py").write_text(SCALING.format(factor))
    edit(Path(folder, "config.json"), auto_map={"AutoModel": "own.Own"})


def other_ids(folder):
    """Two letters change places in the vocabulary."""
    content = json.loads(Path(folder, "tokenizer.json").read_text("utf-8"))
    vocabulary = content["model"]["vocab"]
    vocabulary["3"], vocabulary["4"] = vocabulary["4"], vocabulary["3"]
    Path(folder, "tokenizer.json").write_text(json.dumps(content))


def half_copy(folder):
    tiny.save(Path(folder), tiny.model(seed=9))
    Path(folder, "model.safetensors").rename(Path(folder, "model-00001-of-00002.safetensors"))


@pytest.fixture
def inputs(world, monkeypatch):
    """Overrides for inputs that a test may change."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(Path("modules").resolve()))
    tiny.save(Path("teacher"), tiny.model(seed=1))
    tiny.save(Path("student"), tiny.model())
    lines("a.jsonl", "first")
    lines("b.jsonl", "second")
    Path("t.jinja").write_text(tiny.CHATML)
    names = ["teacher.name=teacher", "model.name=student", "data.sources=[a.jsonl, b.jsonl]", "data.val_size=2"]
    return [*names, "teacher.batch_size=1", "teacher.precision=fp32", "train.steps=2", "cache_dir=cache"]


TRUSTING = ["teacher.trust_remote_code=true", "model.trust_remote_code=true"]
ANSWERING = ["answers={max_tokens: 6, batch_size: 1}", "data.sources=p.txt"]
TEMPLATE = ["data.chat_template=t.jinja"]
# name: the task, its overrides, and the change, which may return further overrides
CHANGES = {
    "a source is edited": ("distill_hidden", [], lambda: lines("a.jsonl", "new")),
    "one is edited and one is gone": (
        "distill_hidden",
        [],
        lambda: lines("a.jsonl", "new") or Path("b.jsonl").unlink(),
    ),
    "a source is mistyped": ("distill_hidden", [], lambda: ["data.sources=[a.jsonl, bb.jsonl]"]),
    "a source is dropped and the other is gone": (
        "distill_hidden",
        [],
        lambda: Path("a.jsonl").unlink() or ["data.sources=a.jsonl"],
    ),
    "the teacher's weights": ("distill_hidden", [], lambda: tiny.save(Path("teacher"), tiny.model(seed=5)) and None),
    "the teacher's config": ("distill_hidden", [], lambda: edit("teacher/config.json", rms_norm_eps=0.1)),
    "the teacher's tokenizer": ("distill_hidden", [], lambda: other_ids("teacher")),
    "the teacher is half copied": ("distill_hidden", [], lambda: half_copy("teacher")),
    "the teacher has lost its weights": ("distill_hidden", [], lambda: Path("teacher/model.safetensors").unlink()),
    "the teacher is not downloaded": ("distill_hidden", [], lambda: ["teacher.name=some/other"]),
    "a tokenizer is not downloaded": ("distill_hidden", [], lambda: ["teacher.tokenizer=some/other"]),
    "the teacher gets an adapter": ("distill_logits", [], lambda: put_adapter("teacher", 1)),
    "the teacher's code": ("distill_hidden", TRUSTING, lambda: put_code("teacher", -1)),
    "the student's code": ("distill_hidden", TRUSTING, lambda: put_code("student", -1)),
    "the student's weights": ("distill_hidden", [], lambda: tiny.save(Path("student"), tiny.model(seed=5)) and None),
    "the student's tokenizer": ("distill_hidden", [], lambda: other_ids("student")),
    "the tokenizer of another family": ("distill_logits", [], lambda: other_ids("student")),
    "the chat template": ("distill_logits", TEMPLATE, lambda: Path("t.jinja").write_text("Hi" + tiny.CHATML) and None),
    "the template is mistyped": ("distill_logits", TEMPLATE, lambda: ["data.chat_template=tt.jinja"]),
    "the stop tokens": (
        "distill_logits",
        ANSWERING,
        lambda: edit("teacher/generation_config.json", eos_token_id=[2, *range(60, 160)]),
    ),
    "the adapter of the model that answers": ("sft", ANSWERING, lambda: put_adapter("teacher", 1)),
}


def weights_after(*arguments):
    try:
        run(*arguments)
    except UserError:
        return None
    return tensors_in(Path(arguments[-1].removeprefix("out="), "checkpoints/step-00000002"))


@pytest.mark.parametrize("name", CHANGES)
def test_after_any_one_change_a_used_cache_dir_gives_what_an_empty_one_does(world, inputs, name):
    task, more, change = CHANGES[name]
    Path("p.txt").write_text("\n".join(f"question {i}" for i in range(8)))
    for folder in ("teacher", "student") if more is TRUSTING else ():
        put_code(folder, 1)
    recipe = [getattr(world, task), *inputs, *more]
    first = weights_after(*recipe, "out=first")
    recipe += change() or []
    used, empty = weights_after(*recipe, "out=used"), weights_after(*recipe, "cache_dir=none", "out=empty")
    assert (used is None) == (empty is None)
    if used:
        torch.testing.assert_close(used, empty, atol=0, rtol=0)
        assert any(key not in first or not torch.equal(used[key], first[key]) for key in used)


@pytest.mark.parametrize("named", [[], ["teacher.cache=carried"]], ids=["in cache_dir", "named"])
@pytest.mark.parametrize("gone", [["a.jsonl"], ["a.jsonl", "b.jsonl", "t.jinja", "teacher", "words"]])
def test_a_recipe_that_names_the_very_inputs_trains_where_they_are_absent(world, inputs, gone, named):
    tiny.tokenizer().save_pretrained("words")
    recipe = [world.distill_logits, *inputs, *TEMPLATE, "teacher.tokenizer=words", *named]
    run(*recipe, "out=here")
    for name in gone:
        shutil.move(name, f"{name}.moved")
    run(*recipe, "data.sources.0.path=./a.jsonl", "out=away")
    assert_identical("here", "away")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.sources=[a.jsonl, typo.jsonl]", "typo.jsonl does not exist"),
        ("teacher.name=typo", "typo is not on this disk, and the cache was made from teacher"),
        ("teacher.tokenizer=typo", "typo is not on this disk"),
    ],
)
def test_a_typo_beside_a_named_cache_is_named(world, inputs, override, words):
    run("cache", world.distill_hidden, *inputs, "teacher.cache=carried")
    assert words in refusal(world.distill_hidden, *inputs, "teacher.cache=carried", override)


def test_an_old_cache_serves_without_its_inputs_but_not_with_only_some_of_its_sources():
    shutil.copytree(FIRST_FORMAT, ".", dirs_exist_ok=True)
    Path("prompts.txt").unlink()
    assert (FIRST_FORMAT / folder_from("cache", "distill_hidden.yaml")).is_dir()
    assert "does not exist" in refusal("cache", "distill_hidden.yaml", "data.sources=[prompts.txt, chats.jsonl]")


@pytest.mark.parametrize(("seed", "said"), [(1, "0 new"), (2, ": 0 examples reused")])
def test_a_cache_that_does_not_record_its_adapter_is_reused_if_it_gives_the_same_targets(world, inputs, seed, said):
    put_adapter("teacher", 1)
    folder = folder_from("cache", world.distill_logits, *inputs)
    for name in ("plan.json", "meta.json"):
        content = json.loads((folder / name).read_text("utf-8"))
        del content["inputs"], content["identity"]["additions"]
        (folder / name).unlink()
        write_checked(folder / name, content | {"fingerprint": "0" * 16})
    folder.rename("cache/targets-0000000000000000")
    put_adapter("teacher", seed)
    assert said in run("cache", world.distill_logits, *inputs)


@pytest.mark.parametrize("task", ["sft", "distill_hidden"])
def test_a_student_with_an_adapter_beside_it_is_refused_by_name(world, inputs, task):
    put_adapter("student", 1)
    assert "student has a PEFT adapter beside its weights" in refusal(getattr(world, task), "model.name=student")


@pytest.mark.parametrize(
    ("task", "change", "words"),
    [
        ("distill_hidden", lambda: other_ids("student"), "the student's tokenizer"),
        ("distill_logits", lambda: other_ids("student"), "the student's tokenizer"),
        ("distill_logits", lambda: edit("map.json", **{"5": 6, "6": 5}), "model.vocab_map"),
        ("distill_logits", lambda: edit("student/generation_config.json", top_k=3), "generation settings"),
        ("distill_hidden", lambda: put_code("student", 2), "the model's own"),
    ],
)
def test_a_resume_compares_the_students_small_files(world, inputs, task, change, words):
    Path("map.json").write_text(json.dumps({i: i for i in range(len(tiny.tokenizer()))}))
    put_code("student", 1)
    more = {"model.vocab_map": ["model.vocab_map=map.json"], "the model's own": TRUSTING}.get(words, [])
    recipe = [getattr(world, task), *inputs, *more]
    run(*recipe, "train.stop_at=1")
    change()
    assert words in refusal(*recipe)


def test_a_tokenizer_that_is_only_saved_anew_is_no_change(world, inputs):
    run(world.distill_logits, *inputs, "train.stop_at=1")
    edit("student/generation_config.json", transformers_version="9.9")
    edit("student/tokenizer_config.json")
    assert "Resuming" in run(world.distill_logits, *inputs)


def test_a_pipelines_cache_is_checked_against_the_installed_diffusers(monkeypatch):
    pipeline = tiny_pipelines.save_text_parts("pipe", "ZImage")
    recipe = [tiny_pipelines.write_recipe(Path(), pipeline, "qwen3"), "data.limit=6"]
    old, encode = folder_from("cache", *recipe), diffusers.ZImagePipeline._encode_prompt

    def in_capitals(self, prompt, **arguments):
        texts = [prompt] if isinstance(prompt, str) else prompt
        return encode(self, [text if "kite" in text else text.upper() for text in texts], **arguments)

    monkeypatch.setattr(diffusers.ZImagePipeline, "_encode_prompt", in_capitals)
    new, afresh = folder_from("cache", *recipe), folder_from("cache", *recipe, "cache_dir=none")
    assert new != old
    assert [e.ids.tolist() for e in TargetCache(new)] == [e.ids.tolist() for e in TargetCache(afresh)]
    assert folder_from("cache", *recipe) == new
    Path("pipe/text_encoder/model.safetensors").unlink()
    assert "does not read prompts as it did" in refusal(*recipe, f"teacher.cache={old}")


@pytest.fixture
def data_set(monkeypatch):
    """A data set on the hub, whose rows depend on its commit. The hub does not answer while `commit` is None."""
    state = SimpleNamespace(commit="a" * 40)

    def info(*_, **__):
        if not state.commit:
            raise ConnectionError
        return SimpleNamespace(sha=state.commit)

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", info)
    rows = lambda source: [{"prompt": f"{source.commit[0]} {i}", "completion": "Yes."} for i in range(12)]  # noqa: E731
    monkeypatch.setattr(hub, "_open", rows)
    return state


@pytest.mark.parametrize("task", ["sft", "distill_hidden"])
def test_a_hub_data_set_counts_by_its_commit_and_a_run_keeps_its_own(world, data_set, task):
    recipe = [getattr(world, task), "data.sources=some/set", "data.val_size=2", "cache_dir=cache"]
    run(*recipe, "out=unbroken")
    run(*recipe, "train.stop_at=2")
    first = inspected(*recipe)
    data_set.commit = "b" * 40
    second = inspected(*recipe)
    assert second != first
    run(*recipe, "out=later")
    assert not torch.equal(*(next(iter(tensors_in(f"{out}/model").values())) for out in ("later", "unbroken")))
    run(*recipe)
    assert_identical("unbroken", "run")
    data_set.commit = None
    assert inspected(*recipe) == second


@pytest.mark.parametrize("task", ["distill_hidden", "pretrain"])
def test_what_an_older_reader_stored_serves_its_run_and_no_new_one(world, monkeypatch, task):
    Path("p.txt").write_text("\n".join(["a fox at dawn", *(f"a cat of {n} summers" for n in range(30))]))
    recipe = [getattr(world, task), "data.sources=p.txt", "cache_dir=cache"]
    with monkeypatch.context() as earlier:
        earlier.setattr(records, "READERS_VERSION", 1)
        for module in (prompts, spool):
            earlier.setattr(module, "only_text", lambda *given, read=module.only_text: read(*given).replace("fox", "f"))
        run(*recipe, "out=unbroken")
        run(*recipe, "train.stop_at=2")
    output = run(*recipe, "out=new")
    assert task == "pretrain" or "33 examples reused, 1 new" in output
    assert inspected(*recipe)[0]["ids"] == inspected(*recipe, "cache_dir=none")[0]["ids"]
    monkeypatch.setattr(Teacher, "__init__", None)
    run(*recipe)
    assert_identical("unbroken", "run")


def test_code_in_a_subfolder_counts_too(world, inputs):
    Path("teacher/code").mkdir()
    edit("teacher/config.json", auto_map={"AutoModel": "code/own.Own"})
    folders = []
    for factor in (1, -1):
        Path("teacher/code/own.py").write_text(SCALING.format(factor))
        folders.append(folder_from("cache", world.distill_hidden, *inputs, *TRUSTING))
    assert folders[0] != folders[1]


def test_a_refusal_for_an_absent_source_says_why_its_cache_does_not_serve(world, inputs):
    run("cache", world.distill_hidden, *inputs)
    Path("b.jsonl").unlink()
    assert "data.limit: None in the cache, 3 in the recipe" in refusal(world.distill_hidden, *inputs, "data.limit=3")
    lines("a.jsonl", "new")
    assert "data.sources.0: not the same" in refusal(world.distill_hidden, *inputs)


def test_a_pipelines_run_is_evaluated_without_its_pipeline_and_its_export_says_what_it_lacks():
    run(tiny_pipelines.write_recipe(Path(), tiny_pipelines.save_text_parts("pipe", "ZImage"), "qwen3"))
    shutil.move("pipe", "moved")
    assert json.loads(folder_from("eval", "run").read_text("utf-8"))["val"]["r2"]
    assert "export it again with teacher.pipeline" in run("export", "run", "--to", "again")


def test_a_run_that_began_before_its_models_code_was_recorded_stays_so():
    shutil.copytree(FIRST_FORMAT, ".", dirs_exist_ok=True)
    run("sft.yaml", "train.stop_at=3")
    assert (
        "code" not in json.loads(Path("runs/sft/checkpoints/step-00000003/run.json").read_text("utf-8"))["fingerprints"]
    )
