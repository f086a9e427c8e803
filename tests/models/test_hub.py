"""Downloads from a stand-in hub on the loopback address."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

import tiny
from harness import assert_identical, inspected, refusal, run
from stillhouse.models import locate
from stillhouse.targets.pipeline import denoiser_type

COMMIT = "a" * 40
TEMPLATE = "{% for m in messages %}{{ m.role }} says {{ m.content }}<|im_end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant says {% endif %}"


class Hub(BaseHTTPRequestHandler):
    lists = True
    lists_only = None  # a commit that the mirror names when it is asked for no revision

    def do_HEAD(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2]
        is_listed = self.lists or (self.lists_only and self.lists_only in path)
        if (name and name not in files) or ("/tree/" in path and not is_listed):
            self.body = b""
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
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
        server.files = {file.name: file.read_bytes() for file in folder.iterdir()} | {"merges.txt": b"#version"}
        server.files |= request.param if isinstance(getattr(request, "param", None), dict) else {}
        threading.Thread(target=server.serve_forever).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
        yield Path("hub/models--some--model/snapshots", COMMIT)
        server.shutdown()
    locate.complete.cache_clear()


def cut_short(snapshot, name):
    (snapshot / name).resolve().unlink()
    (snapshot / name).unlink()
    locate.complete.cache_clear()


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
    locate.complete.cache_clear()
    assert inspected(world.sft, "model.name=some/model") == whole
    cut_short(snapshot, "chat_template.jinja")
    assert "some/model is only partly in" in refusal("prepare", world.sft, "model.name=some/model")


def test_a_file_that_tokenizer_json_repeats_is_neither_needed_nor_fetched(world, snapshot, monkeypatch):
    inspected(world.sft, "model.name=some/model")
    cut_short(snapshot, "merges.txt")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        locate.complete.cache_clear()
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
    locate.download("some/model", None, ["model_index.json"])
    assert denoiser_type.stored_precision("some/model", None) == stored
    assert not list(snapshot.rglob("*.safetensors"))
