"""Text stays text: on its way into a recipe, and on its way out to the terminal."""

import io
import json
from pathlib import Path

import pytest
from rich.console import Console
from rich.text import Text

from harness import run
from stillhouse import console
from stillhouse.commands.exits import reporting_failures
from stillhouse.errors import UserError
from stillhouse.tasks.lookup import load_recipe

BASE = "task: distill_hidden\nmodel: {name: m}\n"
USUAL = BASE + "teacher: {name: t}\ndata: {sources: a.txt}\n"
CODES = "\x1b]0;title\x07\x1b[2J\x9b\u202e"
SPELLED = r"\x1b]0;title\x07\x1b[2J\x9b\u202e"


def load(*overrides, text=USUAL):
    Path("a.yaml").write_text(text)
    return load_recipe(Path("a.yaml"), overrides).flat()


@pytest.mark.parametrize(
    "text",
    [
        *("jersey #7", "0123456", "007", "0.10", "1e5", "1_000", "12:30", "2026-05-01", "2026-13-45", "no", "true"),
        *("{prompt}", "[SEP]", "a: b", "- a", "*star", "&a b", "!wow", "| a", "#1", '"a" and "b"', '"a" #7', "a  b "),
    ],
)
@pytest.mark.parametrize("key", ["out", "teacher.revision", "data.probes.a", "data.sources.0.filter"])
def test_a_text_field_takes_an_override_as_typed(key, text):
    assert load(f"{key}={text}")[key] == text


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("data.template={prompt}", "data.template", "{prompt}"),
        ('data.template="Q:\\n{prompt}"', "data.template", "Q:\n{prompt}"),
        ("teacher.revision='007'", "teacher.revision", "007"),
        ("teacher.revision=null", "teacher.revision", None),
        ("teacher.revision=None", "teacher.revision", None),
        ("data.probes.a=None", "data.probes.a", "None"),
        ("data.probes={1: 007, no: yes}", "data.probes.no", "yes"),
        ("data.negatives=[blurry, 007, no, 'a, b']", "data.negatives", ["blurry", "007", "no", "a, b"]),
        ("data.negatives=[]", "data.negatives", []),
        ("data.negatives=jersey #7", "data.negatives", ["jersey #7"]),
        ("data.negatives=[old] photo", "data.negatives", ["[old] photo"]),
        ("data.sources=007", "data.sources.0.path", "007"),
        ("data.sources=[{path: a, revision: 010, weight: 2}]", "data.sources.0.revision", "010"),
        ("data.sources={path: 0.10}", "data.sources.0.path", "0.10"),
        ("data.sources.0.header=false", "data.sources.0.header", 0),
        ("adapter.layers=[1, 2]", "adapter.layers", [1, 2]),
    ],
)
def test_quotes_lists_and_null_keep_their_meaning(override, key, expected):
    assert load(override)[key] == expected


def test_text_fields_in_a_recipe_file_stay_as_written():
    text = BASE + (
        "out: 2026-05-01\n"
        "teacher: {<<: {subfolder: 1.10}, name: t, revision: 0123456, batch_size: &n 0x10}\n"
        "data: {sources: [007], template: {prompt}, negatives: [no, *n], probes: {1: 12:30}}\n"
    )
    recipe = load(text=text)
    assert recipe["out"] == "2026-05-01"
    assert recipe["teacher.subfolder"] == "1.10"
    assert recipe["teacher.revision"] == "0123456"
    assert recipe["teacher.batch_size"] == 16
    assert recipe["data.sources.0.path"] == "007"
    assert recipe["data.template"] == "{prompt}"
    assert recipe["data.negatives"] == ["no", "0x10"]
    assert recipe["data.probes.1"] == "12:30"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("seed: " + "[" * 5000 + "]" * 5000, "nested deeper"),
        ("seed: &a [*a]", "an alias is inside"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "1,000,000 values"),
        ("seed: " + "1" * 5000, "cannot read"),
    ],
    ids=["deep", "circular", "doubling", "digits"],
)
def test_a_recipe_without_bounds_gets_a_message(more, message):
    with pytest.raises(UserError, match=message):
        load(text=USUAL + more)


@pytest.mark.parametrize("override", ["seed=" + "[" * 5000, "seed=" + "1" * 5000, "a." * 5000 + "a=1"], ids=range(3))
def test_an_override_without_bounds_gets_a_message(override):
    with pytest.raises(UserError):
        load(override)


@pytest.mark.parametrize(
    "show",
    [
        lambda: console.say(CODES),
        lambda: console.warn(CODES),
        lambda: console.table([CODES], []),
        lambda: console.table(["name"], [[CODES]]),
    ],
)
def test_control_codes_are_spelled_out(capsys, show):
    show()
    assert SPELLED in capsys.readouterr().out


def test_coloured_text_keeps_its_colours_in_place(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(
        console, "terminal", Console(file=screen, force_terminal=True, color_system="standard", _environ={})
    )
    console.say(Text.assemble("\x1b[2J\ta\n", ("b\x1b", "green"), "c"))
    assert screen.getvalue() == "\\x1b[2J a\n\x1b[32mb\\x1b\x1b[0mc\n"


@pytest.mark.parametrize("kind", [UserError, OSError, ValueError])
def test_an_error_spells_out_control_codes(capsys, kind):
    with pytest.raises(SystemExit), reporting_failures():
        raise kind(CODES)
    message = capsys.readouterr().err
    assert SPELLED in message
    assert "\x1b" not in message


def test_inspect_shows_escape_codes_as_text(world):
    Path("a.jsonl").write_text(json.dumps({"prompt": "a \x1b[2J fox", "\x1b[2J": 1}))
    output = run("inspect", world.distill_hidden, "data.sources=a.jsonl", "data.val_size=0", "cache_dir=cache")
    assert r"a \x1b[2J fox" in output
    assert "\x1b" not in output
