"""Stored folders with one field of one JSON file edited, and with checksums that vouch for the edit."""

import gc
import io
import json
import shutil
import sys
from contextlib import chdir, suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from unittest.mock import patch

import yaml

import tiny_pipelines
from harness import run
from stillhouse import load_encoder
from stillhouse.errors import Failure
from stillhouse.files import storage
from stillhouse.targets.meta import write_checked

GONE = "the field is removed"
CODE = ["planted", "planted:Task", "planted.Own", {"AutoModel": "planted.Own", "AutoModelForCausalLM": "planted.Own"}]
PLACES = ["../outside/new", "../../../../outside/new", "{top}/outside/new", "{top}/outside"]
VALUES = [GONE, None, True, False, -1, 0, 1, 7, 0.5, 10**12, "", "text", [], [1], {}, {"a": 1}, *CODE, *PLACES]
PLANTED = "import pathlib\npathlib.Path({marker!r}).touch()\n"
FROM_CACHE = ["alone.yaml", "teacher.cache=cached"]
ON_A_RUN = [["eval", "got"], ["export", "got", "--to", "run"], ["r.yaml", "out=got"]]
# name: the task, the commands that make the folder, its files that are edited, and the commands that then read it
SCENES = {
    "hidden states": ("distill_hidden", [["cache", "r.yaml", "teacher.cache=cached"]], "cached", [FROM_CACHE]),
    "logits": ("distill_logits", [["cache", "r.yaml", "teacher.cache=cached"]], "cached", [FROM_CACHE]),
    "samples": (
        "distill_logits",
        [["cache", "r.yaml", "teacher.cache=cached", "teacher.storage=sampled"]],
        "cached",
        [FROM_CACHE],
    ),
    "a pipeline's cache": ("pipeline", [["cache", "r.yaml", "teacher.cache=cached"]], "cached", [FROM_CACHE]),
    "a .pt cache": ("distill_hidden", [["cache", "r.yaml", "--to-pt", "cached"]], "cached", [FROM_CACHE]),
    "an encoder's stages": (
        "distill_hidden",
        [["r.yaml", "out=first"]],
        "cache",
        [["r.yaml"], ["cache", "r.yaml", "data.val_size=3"]],
    ),
    "answers": ("answers", [["generate", "r.yaml"]], "cache", [["r.yaml"], ["generate", "r.yaml", "data.limit=5"]]),
    "token files": ("pretrain", [["prepare", "r.yaml"]], "cache", [["r.yaml"]]),
    "a chat model's run": ("sft", [["r.yaml", "out=got", "train.stop_at=1"]], "got", [*ON_A_RUN, ["chat", "got"]]),
    "an encoder's run": ("distill_hidden", [["r.yaml", "out=got", "train.stop_at=1"]], "got", ON_A_RUN),
    "a pipeline's run": ("pipeline", [["r.yaml", "out=got", "train.stop_at=1"]], "got", ON_A_RUN),
    "a finished run": (
        "sft",
        [["r.yaml", "out=got"]],
        "got",
        [["chat", "got"], ["compare", "got", "--to", "got"], ON_A_RUN[2]],
    ),
    "an encoder": ("distill_hidden", [["r.yaml", "out=got"]], "got/model", [["load_encoder"]]),
    "a pipeline's encoder": ("pipeline", [["r.yaml", "out=got"]], "got/model", [["load_encoder"]]),
    "format 1": (None, [], "cache", [["distill_hidden.yaml"], ["distill_logits.yaml", "out=run"]]),
    "a run of format 1": (None, [], "runs/distill_hidden", [["eval", "runs/distill_hidden"], ["distill_hidden.yaml"]]),
}


def set_the_scene(top, name, world):
    """Fills `top/made`."""
    task, commands, _, _ = SCENES[name]
    if not task:
        shutil.copytree(Path(__file__).with_name("format_v1"), top / "made")
        return
    (top / "made").mkdir(parents=True)
    with chdir(top / "made"):
        _write_recipes(task, world)
        for command in commands:
            run(*command)


def _write_recipes(task, world):
    if task == "pipeline":
        pipeline = tiny_pipelines.save_text_parts("pipe", "StableDiffusionXL")
        file = tiny_pipelines.write_recipe(Path(), pipeline, "clip+", component="text_encoder_2")
    else:
        file = getattr(world, task.replace("answers", "sft"))
    recipe = yaml.safe_load(file.read_text("utf-8")) | {"cache_dir": "cache", "out": "run"}
    recipe["train"]["steps"] = 2
    recipe["data"] |= {"limit": 6, "val_size": 2}
    if task == "answers":
        recipe |= {"teacher": {"name": str(world.teacher)}, "answers": {"max_tokens": 3}}
        recipe["data"]["sources"] = str(world.prompts)
    Path("r.yaml").write_text(json.dumps(recipe))
    Path("alone.yaml").write_text(json.dumps(recipe | {"teacher": {}, "data": {}}))


def fields(top, name):
    """Each field of each JSON file, as the file and the keys that lead to it."""
    made = top / "made"
    files = sorted(file for file in (made / SCENES[name][2]).rglob("*.json") if ".locks" not in file.parts)
    return [(file.relative_to(made), keys) for file in files for keys in _keys(json.loads(file.read_bytes()))]


def _keys(node, keys=()):
    """Of a long list or a vocabulary, the first items stand for the rest."""
    yield keys
    names = list(node) if isinstance(node, dict) else range(len(node))[:2] if isinstance(node, list) else ()
    for name in names[:1] if len(names) > 100 else names:
        yield from _keys(node[name], (*keys, name))


def try_out(top, name, file, keys, value):
    """Runs the scene's commands on a copy with that edit.

    Returns how many of them were not refused, and the names of any files that have appeared where none may.
    """
    work, marker, outside = top / "work", top / "marker", top / "outside"
    gc.collect()  # Windows deletes no file that a refused command still has mapped
    for folder in (work, outside):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(top / "made", work)
    outside.mkdir()
    marker.unlink(missing_ok=True)
    _edit(work / file, keys, value.format(top=top) if isinstance(value, str) else value)
    for folder in (work, (work / file).parent):
        (folder / "planted.py").write_text(PLANTED.format(marker=str(marker)))
    _vouch(work, work / file)
    before, runs = set(work.iterdir()), 0
    with chdir(work):
        for command in SCENES[name][3]:
            with suppress(Failure), patch.object(sys, "stdin", io.StringIO("Hello\n")):
                _run(command)
                runs += 1
    strays = [path.name for path in set(work.iterdir()) - before if path.name not in ("run", "cache")]
    strays += [path.name for path in outside.iterdir()] + sorted(
        {p.name for p in top.iterdir()} - {"made", "work", "outside"}
    )
    return runs, strays


def _run(command):
    if command == ["load_encoder"]:
        load_encoder("got/model").encode("a fox")
    else:
        run(*command, *["--max-tokens", 2] * (command[0] == "chat"))


def _edit(file, keys, value):
    root = {"file": json.loads(file.read_bytes())}
    *parents, last = ("file", *keys)
    holder = reduce(getitem, parents, root)
    if value == GONE:
        del holder[last]
    else:
        holder[last] = value
    file.write_text(json.dumps(root.get("file")))


def _vouch(work, edited):
    """Writes every checksum of the edited file anew, as its maker could."""
    content, checksum = json.loads(edited.read_bytes()), storage.read_digest(edited)
    if isinstance(content, dict) and "checksum" in content:
        edited.unlink()
        write_checked(edited, content)
    if (note := edited.parent / storage.NOTES / f"{edited.name}.sha256").exists():
        note.write_text(checksum)
    for folder in (folder for folder in edited.parents if folder.is_relative_to(work)):
        name = edited.relative_to(folder).as_posix()
        for file in {folder / "manifest.json", folder / "meta.json", folder / "plan.json"} - {edited}:
            listing = json.loads(file.read_bytes()) if file.exists() else {}
            if name in listing.get("extras", ()):
                file.unlink()
                write_checked(file, listing | {"extras": listing["extras"] | {name: checksum}})
            elif file.name == "manifest.json" and name in listing.get("files", ()):
                file.write_text(json.dumps({"files": listing["files"] | {name: storage.manifest_entry(edited)}}))
