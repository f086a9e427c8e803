"""Downloads from a stand-in hub on the loopback address."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import diffusers
import pytest
import sentencepiece
import torch
from huggingface_hub import constants, hf_api
from safetensors.torch import save
from transformers import T5EncoderModel, T5Tokenizer

import tiny
import tiny_pipelines
from harness import assert_identical, folder_from, inspected, refusal, run
from stillhouse import TargetCache
from stillhouse.models import hub
from stillhouse.targets.pipeline import denoiser_type

COMMIT = "a" * 40
TEMPLATE = "{% for m in messages %}{{ m.role }} says {{ m.content }}<|im_end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant says {% endif %}"


class Hub(BaseHTTPRequestHandler):
    lists = True
    is_gated = False
    lists_only = None  # a commit that the mirror names when it is asked for no revision

    def do_HEAD(self):
        files, path = self.files, self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        is_listed = self.lists or (self.lists_only and self.lists_only in path)
        if (name and (self.is_gated or name not in files)) or ("/tree/" in path and not is_listed):
            self.body = b""
            self.send_response(401 if self.is_gated else 404)
            self.send_header("X-Error-Code", "GatedRepo" if self.is_gated else "EntryNotFound")
            self.end_headers()
            return
        if name:
            self.body = files[name]
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": mark(data)} for name, data in files.items()
            ]
            self.body = json.dumps(listing).encode()
        else:
            commit = COMMIT if "/revision/" in path else self.lists_only or COMMIT
            self.body = json.dumps(
                {"id": "some/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
        self.send_response(200)
        for name, value in (("Content-Length", len(self.body)), ("ETag", mark(self.body)), ("X-Repo-Commit", COMMIT)):
            self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


def files_in(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def mark(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def snapshot(monkeypatch, request):
    """Where the cache keeps `some/model`."""
    folder = tiny.save(Path("served"), tiny.model(), tiny.tokenizer(TEMPLATE))
    if getattr(request, "param", None) == "sharded":
        (folder / "model.safetensors").unlink()
        tiny.model().save_pretrained(folder, max_shard_size="40KB")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        monkeypatch.setattr(Hub, "files", files_in(folder) | {"merges.txt": b"#version"}, raising=False)
        Hub.files |= request.param if isinstance(getattr(request, "param", None), dict) else {}
        threading.Thread(target=server.serve_forever).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)  # diffusers asks through this one
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
        yield Path("hub/models--some--model/snapshots", COMMIT)
        server.shutdown()
    hub.complete.cache_clear()


def cut_short(snapshot, name):
    (snapshot / name).resolve().unlink()
    (snapshot / name).unlink(missing_ok=True)  # without symbolic links, that was the file itself
    hub.complete.cache_clear()


@pytest.mark.parametrize("listed", [True, False], ids=["with the hub's listing", "without"])
@pytest.mark.parametrize("missing", ["chat_template.jinja", "tokenizer_config.json", "tokenizer.json"])
def test_a_half_downloaded_tokenizer_is_completed(world, snapshot, missing, listed):
    whole = inspected(world.sft, "model.name=some/model")
    assert "assistant says" in tiny.tokenizer().decode(whole[0]["ids"])
    cut_short(snapshot, missing)
    if not listed:
        shutil.rmtree(snapshot.parents[1] / "trees")
    assert inspected(world.sft, "model.name=some/model") == whole
    assert (snapshot / missing).exists()


def test_offline_a_whole_tokenizer_works_and_a_half_one_is_refused(world, snapshot, monkeypatch):
    whole = inspected(world.sft, "model.name=some/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.complete.cache_clear()
    assert inspected(world.sft, "model.name=some/model") == whole
    cut_short(snapshot, "chat_template.jinja")
    assert "some/model is only partly in" in refusal("prepare", world.sft, "model.name=some/model")


def test_a_file_that_tokenizer_json_repeats_is_neither_needed_nor_fetched(world, snapshot, monkeypatch):
    inspected(world.sft, "model.name=some/model")
    cut_short(snapshot, "merges.txt")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        hub.complete.cache_clear()
        assert inspected(world.sft, "model.name=some/model")
    assert not (snapshot / "merges.txt").exists()


@pytest.mark.parametrize(("snapshot", "lists_only"), [("whole", "b" * 40), ("sharded", None)], indirect=["snapshot"])
def test_a_mirror_that_cannot_list_files_gives_the_same_run(world, snapshot, lists_only, monkeypatch):
    monkeypatch.setattr(Hub, "lists", False)
    monkeypatch.setattr(Hub, "lists_only", lists_only)
    run(world.sft, "model.name=some/model", "out=mirrored")
    run(world.sft, "model.name=served", "out=local")
    assert_identical("mirrored", "local")


DENOISER = "transformer/diffusion_pytorch_model"
PIPELINE = {"model_index.json": b'{"transformer": ["diffusers", "AutoModel"]}'}
WHOLE = {f"{DENOISER}.safetensors": save({"weight": torch.ones(4).half()})}
SHARDED = {
    f"{DENOISER}.safetensors.index.json": b'{"weight_map": {"weight": "first.safetensors"}}',
    "transformer/first.safetensors": save({"weight": torch.ones(4).bfloat16()}),
}


@pytest.mark.parametrize(
    ("snapshot", "stored"),
    [(PIPELINE | WHOLE, "fp16"), (PIPELINE | SHARDED, "bf16"), (PIPELINE, None)],
    indirect=["snapshot"],
)
def test_a_denoisers_type_is_read_on_the_hub_without_keeping_its_weights(snapshot, stored):
    denoiser_type._count_on_the_hub.cache_clear()
    hub.download("some/model", None, ["model_index.json"])
    assert denoiser_type.stored_precision("some/model", None) == stored
    assert not list(snapshot.rglob("*.safetensors"))


def weights_in(snapshot):
    return sorted(file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*.safetensors"))


def served_recipe(folder, student="t5", **teacher):
    Hub.files = files_in(folder)
    return [tiny_pipelines.write_recipe(Path(), "some/model", student, **teacher), "data.limit=8"]


@pytest.fixture
def with_variants():
    """As Stable Diffusion 3.5's repository has them: all weights again in fp16, and the T5's in shards."""
    folder = tiny_pipelines.save_whole_flux("pipe")
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    shutil.rmtree(folder / "text_encoder_2")
    pipe.text_encoder_2.save_pretrained(folder / "text_encoder_2", max_shard_size="100KB")
    pipe.to(torch.float16).save_pretrained("half", variant="fp16", max_shard_size="50KB")
    shutil.copytree("half", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("config.json"))
    return served_recipe(folder, pipeline_args={"max_sequence_length": 32})


def test_one_set_of_the_teachers_weights_is_fetched(snapshot, with_variants):
    run("cache", *with_variants)
    assert weights_in(snapshot) == sorted(name for name in Hub.files if name.startswith("text_encoder_2/model-"))


def test_the_variant_that_diffusers_has_cached_serves_and_nothing_more_is_fetched(snapshot, with_variants):
    diffusers.DiffusionPipeline.download("some/model", variant="fp16")
    cached = weights_in(snapshot)
    assert all(".fp16" in name for name in cached)
    run(*with_variants, "teacher.cache=targets", "adapter.token_embeddings=8")
    assert weights_in(snapshot) == cached
    example = TargetCache("targets")[0]
    teacher = T5EncoderModel.from_pretrained("half/text_encoder_2", variant="fp16", dtype=torch.float32)
    wanted = teacher(example.ids[None]).last_hidden_state[0, example.positions]
    torch.testing.assert_close(example.y.float(), wanted, atol=0.02, rtol=0.02)


def test_a_variant_is_fetched_where_there_are_no_other_weights(world, snapshot):
    Hub.files["model.fp16.safetensors"] = Hub.files.pop("model.safetensors")
    run(world.sft, "model.name=some/model", "out=variant")
    run(world.sft, "model.name=served", "out=local")
    assert_identical("variant", "local")


@pytest.mark.parametrize("key", ["teacher={name: some/model}", "teacher={pipeline: some/model}"])
def test_a_gated_repository_names_its_licence_page_and_the_login(world, snapshot, key, monkeypatch):
    Hub.files |= PIPELINE
    monkeypatch.setattr(Hub, "is_gated", True)
    message = refusal("cache", world.distill_hidden, key, "data={sources: [], limit: 4}")
    assert "licence at https://huggingface.co/some/model" in message
    assert "hf auth login" in message


def with_part(folder, part, kind):
    index = json.loads((folder / "model_index.json").read_text("utf-8"))
    (folder / "model_index.json").write_text(json.dumps(index | {part: ["transformers", kind]}))


@pytest.mark.parametrize("family", ["CogVideoX", "LTX", "PixArtSigma"])
def test_a_pipeline_with_only_a_sentencepiece_file_trains(snapshot, family):
    folder = tiny_pipelines.save_text_parts("pipe", family)
    shutil.rmtree(folder / "tokenizer")
    (folder / "tokenizer").mkdir()
    with (folder / "tokenizer/spiece.model").open("wb") as file:
        settings = {"vocab_size": 300, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(input=tiny.DATA / "prompts.txt", model_writer=file, **settings)
    (folder / "tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 0}')
    with_part(folder, "tokenizer", "T5Tokenizer")
    recipe = served_recipe(folder)
    T5Tokenizer.from_pretrained(folder / "tokenizer").save_pretrained("student")
    run(*recipe)
    example = TargetCache(folder_from("cache", *recipe))[0]
    wanted = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer/spiece.model")).encode(example.text.lower())
    assert example.ids[: len(wanted) + 1].tolist() == [*wanted, 1]


@pytest.mark.skipif(bool(find_spec("torchvision")), reason="torchvision is installed")
@pytest.mark.parametrize(
    ("family", "part", "kind"),
    [("Flux2", "tokenizer", "PixtralProcessor"), ("QwenImage21", "processor", "Qwen3VLProcessor")],
)
def test_a_processor_that_needs_torchvision_says_so(snapshot, family, part, kind):
    folder = tiny_pipelines.save_text_parts("pipe", family)
    with_part(folder, part, kind)
    for medium, name in (("image", "preprocessor_config.json"), ("video", "video_preprocessor_config.json")):
        (folder / part / name).write_text(json.dumps({f"{medium}_processor_type": f"Qwen2VL{medium.title()}Processor"}))
    assert "pip install torchvision" in refusal("cache", *served_recipe(folder, "qwen3"))
