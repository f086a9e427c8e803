"""What differs on Windows and on a mounted drive. These run on every system, and hold each to the same results."""

import errno
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness import MAIN, assert_identical, folder_from, installed_launcher, refusal, resolved, run, summary
from stillhouse import console
from stillhouse.engine import launching
from stillhouse.files import bundled, disks

ODD = "my files 模型"


def failing(number, winerror=None):
    error = OSError(number, os.strerror(number))
    if winerror:
        error.winerror = winerror

    def fail(*_, **__):
        raise error

    return fail


def test_paths_with_spaces_and_chinese_work_in_recipes_and_overrides(world):
    folder = Path(ODD).resolve()
    shutil.copytree(world.teacher, folder / "老师")
    shutil.copyfile(world.prompts, folder / "提示 词.txt")
    recipe = yaml.safe_load(world.distill_hidden.read_bytes())
    recipe["teacher"]["name"], recipe["cache_dir"] = str(folder / "老师"), str(folder / "缓存")
    (folder / "配方.yaml").write_bytes(yaml.safe_dump(recipe, allow_unicode=True).encode())
    command = [folder / "配方.yaml", f"data.sources={folder / '提示 词.txt'}", f"out={folder / '结果'}"]
    run(*command, "train.stop_at=2")
    run(*command)
    run("eval", folder / "结果")
    assert folder_from("export", folder / "结果", "--dtype", "bf16") == folder / "结果/model-bf16"
    run(world.distill_hidden, "cache_dir=plain")
    assert_identical("run", folder / "结果")
    assert resolved(folder / "结果")["cache_dir"] == (folder / "缓存").as_posix()


@pytest.mark.parametrize("path", [r"C:\Users\me\chats.jsonl", r"D:\new\train.jsonl", r"D:\data\chats.jsonl"])
def test_backslashes_between_double_quotes_are_named_as_the_cause(path):
    Path("mine.yaml").write_text(f'task: sft\nmodel: {{name: m}}\ndata: {{sources: "{path}"}}', "utf-8")
    assert "use single quotes, or / in a path" in refusal("mine.yaml")


def test_a_missing_folder_on_a_drive_is_not_taken_for_a_hub_id(world):
    assert "Q:/student: no such folder" in refusal(world.sft, "model.name=Q:/student")


def test_fingerprints_are_the_same_on_every_system(world):
    """Windows would order these files otherwise, and end the lines of a trained tokenizer's files otherwise."""
    Path("texts").mkdir()
    for name in ("a.txt", "B.txt", "c.txt"):
        Path("texts", name).write_bytes(f"{name} tells of a heron in the reeds, and of the mill.\n".encode() * 60)
    recipe = [world.pretrain, "data.sources=texts", "model.tokenizer=null", "model.bpe_size=280", "cache_dir=cache"]
    assert folder_from("prepare", *recipe).name == "text-b0bd7cf57d87884b"


def test_what_a_run_writes_names_files_and_ends_lines_in_one_way(world):
    run(world.distill_hidden, "cache_dir=cache")
    for file in (file for pattern in ("*.yaml", "*.csv", "*.jsonl", "*.md") for file in Path().rglob(pattern)):
        assert b"\r" not in file.read_bytes(), file
    for name in ("manifest.json", "run.json", "meta.json", "summary.json"):
        for file in Path().rglob(name):
            assert b"\r" not in file.read_bytes(), file
    for file in Path().rglob("manifest.json"):
        assert not any("\\" in name for name in json.loads(file.read_bytes())["files"])


def test_piped_text_is_utf_8_whatever_the_systems_code_page(world):
    Path("mine.txt").write_bytes("一只苍鹭\nun héron\n".encode())
    command = [sys.executable, MAIN, "inspect", world.distill_hidden, "data.sources=mine.txt", "data.val_size=0"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}).decode()
    assert "一只苍鹭" in printed
    assert "un héron" in printed


def test_a_printed_command_gives_the_same_words_to_this_systems_shell():
    words = [str(Path("my runs", "first")), "out=a b"]
    line = console.typed(sys.executable, "-c", "import sys; print(sys.argv[1:])", *words)
    assert subprocess.check_output(line, shell=True, text=True).strip() == str(words)


def test_a_file_that_a_scanner_holds_for_a_moment_costs_nothing(world, monkeypatch):
    run(world.sft, "out=undisturbed", "checkpoint.every=1")
    monkeypatch.setattr(disks, "PAUSES", (0, 0))
    for module, name in ((os, "replace"), (os, "unlink"), (shutil, "rmtree")):
        real, tries = getattr(module, name), []

        def held_at_first(*paths, real=real, tries=tries, **options):
            is_ours = sys._getframe(1).f_code is disks._patiently.__code__
            tries += paths[:is_ours]
            return failing(errno.EACCES, 32)() if is_ours and len(tries) % 2 else real(*paths, **options)

        monkeypatch.setattr(module, name, held_at_first)
    assert "warning" not in run(world.sft, "checkpoint.every=1", "cache_dir=cache")
    run("export", "run")
    assert_identical("undisturbed", "run")


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK], ids=errno.errorcode.get)
def test_a_drive_without_locks_links_or_renames_serves(number, world, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    run(world.distill_hidden, "out=ordinary")
    Path("drive").mkdir()
    flock = fcntl.flock

    def is_on_the_drive(descriptor):
        return "/drive/" in os.readlink(f"/proc/self/fd/{descriptor}")

    monkeypatch.setattr(
        fcntl, "flock", lambda file, how: (failing(number) if is_on_the_drive(file) else flock)(file, how)
    )
    for name in ("link", "rename", "replace", "fsync"):
        monkeypatch.setattr(os, name, failing(number))
    recipe = [world.distill_hidden, "out=drive/run", "cache_dir=drive/cache"]
    run("cache", *recipe, "data.limit=20")
    run(*recipe, "train.stop_at=2")
    with disks.lock(Path("drive/run/run")):
        assert "another job is running" in refusal(*recipe)
        shutil.copytree("drive", "as a kill would leave it")
    shutil.rmtree("drive")
    shutil.copytree("as a kill would leave it", "drive")
    run(*recipe)
    assert summary("drive/run")["val"]["r2"] == pytest.approx(summary("ordinary")["val"]["r2"], abs=1e-3)
    assert not list(Path("drive").rglob("*.tmp"))


def test_without_deepspeed_its_config_is_refused_with_the_way_out(world, monkeypatch):
    monkeypatch.setattr(launching, "find_spec", lambda name: None)
    assert "zero2_offload" not in refusal(world.sft, "train.max_memory=1KiB")
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    assert "under WSL; or leave the config out, and train a LoRA" in refusal(world.sft)


def test_the_launcher_passes_its_arguments_on_and_returns_the_status(world, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    launcher = installed_launcher()
    assert not subprocess.call(
        [launcher, world.pretrain, f"out={ODD}"], env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    )
    assert summary(ODD)["finished"]
    wrong = subprocess.run([launcher, "--config=none"], capture_output=True, text=True)
    assert (wrong.returncode, "choose from: cpu cpu_ddp" in wrong.stderr) == (2, True)


@pytest.mark.parametrize(
    ("is_windows", "card", "build"),
    [
        (True, ("581.29", "7.5"), "cu130"),
        (True, ("566.36", "7.5"), "cu126"),
        (True, None, ""),
        (False, ("581.29", "7.5"), ""),
    ],
)
def test_on_windows_with_a_card_the_launcher_takes_torch_from_its_own_index(is_windows, card, build, monkeypatch):
    def nvidia_smi(command, **_):
        if not card:
            raise FileNotFoundError
        return subprocess.CompletedProcess(
            command, 0, card[1] if "compute_cap" in command[1] else f"RTX 2060, {card[0]}"
        )

    monkeypatch.setattr(subprocess, "run", nvidia_smi)
    choose = runpy.run_path(str(bundled.ROOT / "launch/launcher.py"))["torch_to_install"]
    monkeypatch.setitem(choose.__globals__, "IS_WINDOWS", is_windows)
    wanted = [f"torch==2.13.0+{build}", "--index-url", f"https://download.pytorch.org/whl/{build}"]
    assert choose() == (wanted if build else ["torch==2.13.0"])
