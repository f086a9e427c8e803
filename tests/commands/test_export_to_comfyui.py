"""`export --comfyui` and its recipe, without ComfyUI. tests/node/ has what the node then does."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import tiny
import tiny_pipelines
from harness import assert_identical, refusal, resolved, run, summary
from stillhouse import TargetCache
from stillhouse.files import bundled
from stillhouse.node.student_file import Refusal, StudentFile
from tiny_comfyui import RECIPE

STUDENT, NODE = Path("ComfyUI/models/text_encoders/run.safetensors"), Path("ComfyUI/custom_nodes/stillhouse")


def recipe_for(folder, family):
    pipeline = tiny_pipelines.save_text_parts(folder / "pipeline", family)
    return tiny_pipelines.write_recipe(folder, pipeline, tiny_pipelines.FAMILIES[family].split()[-1])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flux")
    return folder / "run", run(recipe_for(folder, "Flux"), "checkpoint.every=2", "checkpoint.keep=3")


@pytest.fixture
def export(trained):
    Path("ComfyUI/custom_nodes").mkdir(parents=True)
    return ["export", trained[0], "--comfyui", "ComfyUI"]


def files_in(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_the_run_names_the_command_and_that_says_what_to_click(trained, export):
    assert f"stillhouse export {trained[0]} --comfyui" in trained[1]
    printed = run(*export)
    assert "Set student to run.safetensors, type to flux, other to your clip_l file" in printed
    assert printed.splitlines()[-1] == str(STUDENT)


def test_the_node_has_the_code_that_trains_and_the_file_has_no_path(trained, export):
    run(*export)
    code = bundled.ROOT / "trainer/stillhouse/models/modeling_stillhouse.py"
    assert (NODE / "models/modeling_stillhouse.py").read_bytes() == code.read_bytes()
    assert not [file for file in NODE.rglob("*.py") if re.search(rb"(from|import) stillhouse\b", file.read_bytes())]
    assert trained[0].parent.name.encode() not in STUDENT.read_bytes()


def test_its_student_is_in_16_bits_but_for_what_t5_needs_in_32(export):
    for options, narrow in (([], torch.float16), (["--dtype", "bf16"], torch.bfloat16)):
        run(*export, *options)
        types = {name: weight.dtype for name, weight in StudentFile.read(STUDENT).weights.items()}
        for name, dtype in types.items():
            assert dtype == (narrow if name.startswith("student.") and ".wo." not in name else torch.float32)


def test_a_second_export_updates_its_own_and_leaves_the_users(export):
    run(*export)
    theirs = {NODE / "notes.txt": b"mine", STUDENT.with_name("t5xxl.safetensors"): b"mine too"}
    for file, content in theirs.items():
        file.write_bytes(content)
    (NODE / "node/nodes.py").unlink()
    run(*export)
    run(*export, "--checkpoint", "2")
    assert (NODE / "node/nodes.py").is_file()
    assert STUDENT.with_name("run-step-00000002.safetensors").is_file()
    assert {file: file.read_bytes() for file in theirs} == theirs


@pytest.mark.parametrize("exported", [False, True], ids=["theirs", "edited"])
@pytest.mark.parametrize("file", [STUDENT, NODE / "__init__.py"], ids=["student", "node"])
def test_a_file_that_we_did_not_write_stops_the_export(file, exported, export):
    if exported:
        run(*export)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"mine")
    before = files_in("ComfyUI")
    assert f"{file} is not as Stillhouse wrote it" in refusal(*export)
    assert files_in("ComfyUI") == before


def test_the_wrong_folder_is_refused_with_the_right_one(export):
    for near in (".", "ComfyUI/custom_nodes"):
        assert re.search("did you mean .*ComfyUI[?]", refusal(*export[:-1], near))
    assert "is not ComfyUI's folder" in refusal(*export[:-1], "a/b/typo")
    assert "remove --to" in refusal(*export, "--to", "elsewhere")
    assert not files_in(".")


def test_a_run_that_is_not_for_comfyui_is_refused(world, export, tmp_path):
    run(world.sft, "out=chats")
    run(world.distill_hidden, "out=plain")
    run(recipe_for(tmp_path, "Flux"), "data.comfyui=false")
    assert "is for a text encoder" in refusal("export", "chats", *export[2:])
    for folder in ("plain", "run"):
        assert "launch/recipes/comfyui.yaml" in refusal("export", folder, *export[2:])
    assert not files_in("ComfyUI")


def test_a_family_whose_tokenizer_comfyui_cannot_get_is_refused(export, tmp_path):
    run(recipe_for(tmp_path, "Wan"))
    assert "SentencePiece" in refusal("export", "run", *export[2:])


def test_a_file_from_a_newer_release_is_refused(export):
    run(*export)
    with safe_open(STUDENT, "pt") as file:
        assert json.loads(file.metadata()["stillhouse"])["version"] == 1
    Path("newer").write_bytes(STUDENT.read_bytes().replace(rb"\"version\": 1", rb"\"version\": 2"))
    with pytest.raises(Refusal, match="newer Stillhouse"):
        StudentFile.read(Path("newer"))


@pytest.mark.parametrize(
    ("family", "overrides", "said"),
    [
        ("Sana", [], "does not serve the gemma2 encoder of a SanaPipeline"),
        ("Flux", ["teacher.component=text_encoder"], "does not serve the clip_text_model encoder"),
        ("Flux", ["data.vary_padding=false"], "remove data.vary_padding"),
    ],
)
def test_what_the_node_could_not_load_is_refused_before_the_teacher_runs(family, overrides, said, tmp_path):
    assert said in refusal(recipe_for(tmp_path, family), "data.comfyui=true", *overrides)
    assert not list(Path().glob("cache/targets-*"))


def test_another_pipeline_in_the_same_folder_is_told_to_take_a_new_one(tmp_path):
    run(recipe_for(tmp_path, "Flux"))
    chroma = tiny_pipelines.save_text_parts("chroma", "Chroma")
    assert "set `out` to a new folder" in refusal("recipe.yaml", f"teacher.pipeline={chroma}")


def test_prompts_that_comfyui_reads_otherwise_are_trained_both_ways(tmp_path):
    recipe = recipe_for(tmp_path, "Lumina2")
    run(recipe)
    run(recipe, "out=resumed", "train.stop_at=2")
    run(recipe, "out=resumed")
    assert_identical("run", "resumed")
    (folder,) = Path("cache").glob("targets-*")
    train = TargetCache(folder).corpus().splits["train"]
    words = tiny_pipelines.tokenizer("gemma")
    bare = [train[row].ids.tolist() for row in range(len(train)) if train[row].kind == "comfyui"]
    assert sorted(bare) == sorted(words(tiny_pipelines.TRAINED).input_ids)
    assert len(train) == 2 * len(bare)

    run(recipe, "out=without", "data.comfyui=false")
    assert "comfyui" not in summary("without")["val"]
    assert len({str(TargetCache(folder).meta["mean"]) for folder in Path("cache").glob("targets-*")}) == 1


@pytest.mark.parametrize(
    ("family", "student", "has_a_lora"), [("Flux", "google/flan-t5-small", False), ("ZImage", "Qwen/Qwen3-0.6B", True)]
)
def test_the_bundled_recipe_chooses_a_student_and_keeps_it(family, student, has_a_lora, tmp_path):
    recipe_for(tmp_path, family)
    tiny.save(
        student, tiny.model("qwen3" if has_a_lora else "t5"), tiny_pipelines.tokenizer("chat" if has_a_lora else "t5")
    )
    recipe = [RECIPE, "teacher.pipeline=pipeline", "data.sources=train.txt", "data.bundled_prompts=false"]
    recipe += ["train.steps=2", "adapter.width=16", "log.wandb.mode=disabled"]
    assert f"The student is {student}" in run(*recipe, "train.stop_at=1")
    run(*recipe)
    assert summary("runs/comfyui")["finished"]
    model = resolved("runs/comfyui")["model"]
    assert (model["name"], bool(model["lora"])) == (student, has_a_lora)
