"""Damage is seen and named, and no side matter stands between a user and the model."""

import json
import re
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest

from harness import assert_identical, flip_a_bit, folder_from, log, refusal, run
from stillhouse import TargetCache
from stillhouse.errors import Failure, UserError
from stillhouse.tasks.causal_lm import CausalLm
from stillhouse.training import run_folder


@pytest.fixture(scope="module")
def made(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run(world.sft, f"out={folder}/unbroken")
    run(world.sft, f"out={folder}/run", "train.stop_at=3")
    return folder


@pytest.fixture
def begun(made, in_a_scratch_folder):
    shutil.copytree(made, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("mark", [b'{"step": 2', b'"loss_ema"', b', "lr"', b"\n"])
def test_a_flipped_bit_in_the_log_costs_a_line_or_two(world, begun, mark):
    path = Path("run/log.jsonl")
    flip_a_bit(path, path.read_bytes().index(mark))
    damaged = path.read_bytes()
    run("compare", "run")
    assert "run/log.jsonl is not as Stillhouse wrote it" in run(world.sft)
    assert Path("run/log.yours.jsonl").read_bytes() == damaged
    assert len(log("run")) >= len(log("unbroken")) - 2
    assert_identical("unbroken", "run")


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace(",", ";").replace(".", ",").encode("utf-8-sig"),
        lambda text: re.sub(r"([^,\n]+)", r'"\1"', text).encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: (text + "my note").encode(),
    ],
    ids=["CRLF", "semicolons", "quotes", "UTF-16", "a note"],
)
def test_metrics_that_a_spreadsheet_saved_are_kept_and_lose_no_row(world, begun, save):
    path = Path("run/metrics.csv")
    path.write_bytes(saved := save(path.read_text("utf-8")))
    run(world.sft)
    assert Path("run/metrics.yours.csv").read_bytes() == saved
    assert_identical("unbroken", "run")


@pytest.mark.parametrize("size", [0, -1], ids=["emptied", "without its last line break"])
def test_metrics_that_were_cut_short_catch_up_with_the_log(world, begun, size):
    path = Path("run/metrics.csv")
    path.write_text(path.read_text("utf-8")[:size], "utf-8")
    run(world.sft)
    assert_identical("unbroken", "run")


def test_lines_that_a_kill_tore_are_cut_without_a_word(world, begun):
    for name, torn in (("metrics.csv", "4,6.2"), ("log.jsonl", '{"step": 4, "lo')):
        with Path("run", name).open("a") as file:
            file.write(torn)
    assert "warning" not in run(world.sft)
    assert_identical("unbroken", "run")


@pytest.mark.draws
def test_a_name_with_dollar_signs_is_drawn_as_it_is(world):
    assert "warning" not in run(world.sft, "out=cost_$5_$10")
    assert Path("cost_$5_$10/curves.png").exists()


def test_a_plotting_error_is_a_warning(world, begun, monkeypatch):
    monkeypatch.setattr(run_folder, "plot", Mock(side_effect=ValueError("planted")))
    assert "drawing run/curves.png failed: planted" in run(world.sft)
    assert_identical("unbroken", "run")


@pytest.mark.parametrize("gone", ["model/model.safetensors", "model/tokenizer.json", "summary.json"])
def test_what_is_gone_from_a_finished_run_is_written_again(world, begun, gone):
    before = Path("unbroken", gone).read_bytes()
    Path("unbroken", gone).unlink()
    assert "nothing to train" not in run(world.sft, "out=unbroken")
    assert Path("unbroken", gone).read_bytes() == before


@pytest.mark.draws
def test_a_run_killed_while_drawing_its_curves_gets_them(world, begun):
    curves = Path("unbroken/curves.png")
    curves.rename(draft := curves.with_name(".curves.png.tmp"))
    assert "nothing to train" in run(world.sft, "out=unbroken")
    assert curves.read_bytes().startswith(b"\x89PNG")
    assert not draft.exists()


def test_exported_weights_that_changed_are_named(world, begun):
    flip_a_bit(Path("unbroken/model/model.safetensors"))
    assert "model.safetensors has changed since it was exported" in run(world.sft, "out=unbroken")


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("key", ["norm_floor", "mean", "depth"])
def test_a_flipped_digit_in_a_caches_meta_is_seen_and_mended(world, key, released):
    if released:
        shutil.copytree(Path(__file__).parents[1] / "format_v1", ".", dirs_exist_ok=True)
    command = ["cache", "distill_hidden.yaml" if released else world.distill_hidden, "cache_dir=cache"]
    path = folder_from(*command) / "meta.json"
    expected = json.loads(path.read_text("utf-8"))[key if key != "depth" else "teacher"]
    assert len(TargetCache(path.parent))
    flip_a_bit(path, re.search(rf'"{key}": [^1-9]*\d', path.read_text("utf-8")).end() - 1)
    with pytest.raises(UserError, match=r"meta\.json is missing or damaged"):
        TargetCache(path.parent)
    assert f"0 of {3 if released else 7} shards to compute" in run(*command)
    found = TargetCache(path.parent).meta[key if key != "depth" else "teacher"]
    assert found == (pytest.approx(expected, rel=1e-9) if key == "mean" else expected)


def test_damaged_token_files_are_refused_as_a_source(world):
    folder = folder_from("prepare", world.pretrain, "cache_dir=cache")
    flip_a_bit(folder / "train.bin", 10)
    assert "train.bin does not match its checksum" in refusal(world.pretrain, f"data.sources={folder}")


@contextmanager
def files_limited_to(size):
    """Writing past the limit fails inside each library, as it does on a full disk."""
    resource = pytest.importorskip("resource")
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("prepare SFT cache_dir=cache", "cache/tokens-"),
        ("prepare PRETRAIN cache_dir=cache", "cache/text-"),
        ("prepare PRETRAIN cache_dir=cache model.tokenizer=null model.bpe_size=400", "cache/bpe-"),
        ("cache DISTILL_HIDDEN teacher.cache=targets", "targets/"),
        ("cache DISTILL_HIDDEN --to-pt pt", "pt"),
        ("export run", "run/model"),
        ("trim-vocab SFT --to trimmed", "trimmed"),
        ("compare run", "compare.png"),
        ("init mine", "mine/data/"),
    ],
)
def test_a_full_disk_is_named_with_its_path_and_the_rerun_works(world, begun, command, place):
    words = [getattr(world, word.lower()) if word.isupper() else word for word in command.split()]
    run("cache", world.distill_hidden)
    run("trim-vocab", world.sft, "--to", "warm")
    with files_limited_to(2000):
        message = refusal(*words, kind=Failure)
    assert re.search(rf"writing \S*{place}\S* failed \(is the disk full\?\)", message), message
    run(*words)


def test_a_bug_among_ranks_keeps_its_traceback(world, monkeypatch):
    monkeypatch.setattr(CausalLm, "export", Mock(side_effect=KeyError("x")))
    with pytest.raises(KeyError):
        run(world.sft)
