"""Whatever a stored JSON file says, the result is a refusal or a run: no traceback, no import, no write elsewhere."""

import random

import pytest

import edited_folders
from edited_folders import CODE, PLACES, SCENES, VALUES

EDITS = 4  # for each scene
# A field that names a place or code, in each scene that has one.
TEMPTING = {
    "hidden states": [("meta.json", "files", 0, "name"), ("meta.json", "identity", "data.template")],
    "a .pt cache": [("meta.json", "shards", 0)],
    "a chat model's run": [
        ("run.json", "recipe", "task"),
        ("run.json", "recipe", "cache_dir"),
        ("run.json", "wandb_id"),
    ],
    "an encoder's run": [("run.json", "recipe", "teacher", "cache")],
    "an encoder": [("config.json", "student", "module"), ("config.json", "auto_map")],
}


@pytest.mark.parametrize("scene", SCENES)
def test_any_edit_ends_in_a_refusal_or_a_run(world, tmp_path, scene):
    edited_folders.set_the_scene(tmp_path, scene, world)
    fields, chance = edited_folders.fields(tmp_path, scene), random.Random(scene)
    edits = [(*chance.choice(fields), chance.choice(VALUES)) for _ in range(EDITS)]
    for name, *keys in TEMPTING.get(scene, ()):
        file = max(file for file, _ in fields if file.name == name)
        edits += [(file, keys, value) for value in (CODE[1], CODE[3], PLACES[2])]
    for file, keys, value in edits:
        _, strays = edited_folders.try_out(tmp_path, scene, file, keys, value)
        assert strays == [], (file, keys, value)


@pytest.mark.parametrize(("scene", "name"), [("logits", "meta.json"), ("a chat model's run", "run.json")])
def test_an_edit_reaches_the_commands_and_is_not_merely_taken_for_damage(world, tmp_path, scene, name):
    edited_folders.set_the_scene(tmp_path, scene, world)
    file = max(file for file, _ in edited_folders.fields(tmp_path, scene) if file.name == name)
    runs, _ = edited_folders.try_out(tmp_path, scene, file, ["a new key"], 1)
    assert runs == len(SCENES[scene][3])
