"""Prompts from the PNG files of ComfyUI and AUTOMATIC1111."""

import json
from pathlib import Path

import pytest
from PIL import Image, ImageFile
from PIL.PngImagePlugin import PngInfo

from harness import assert_identical, folder_from, inspected, refusal, run
from stillhouse.corpus.prompts import texts_of
from stillhouse.corpus.readers.records import Reader
from stillhouse.recipe.data import Data

SETTINGS = 'Steps: 20, Sampler: Euler a, CFG scale: 7, Seed: 1, Size: 512x512, Lora hashes: "a: b"'


def picture(name, **chunks):
    info, path = PngInfo(), Path("output", name)
    for key, text in chunks.items():
        info.add_text(key, text)
    path.parent.mkdir(exist_ok=True, parents=True)
    Image.new("RGB", (4, 4)).save(path, pnginfo=info)


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs, "_meta": {"title": kind}}


def graph(positive, negative="", **more):
    nodes = {
        "4": node("CheckpointLoaderSimple", ckpt_name="model.safetensors"),
        "6": positive if isinstance(positive, dict) else node("CLIPTextEncode", text=positive, clip=["4", 1]),
        "7": node("CLIPTextEncode", text=negative, clip=["4", 1]),
        "3": node("KSampler", seed=1, sampler_name="euler", model=["4", 0], positive=["6", 0], negative=["7", 0]),
        "8": node("VAEDecode", samples=["3", 0], vae=["4", 2]),
        "9": node("SaveImage", filename_prefix="ComfyUI", images=["8", 0]) | {"is_changed": [float("nan")]},
    }
    return json.dumps(nodes | more)


def read(path="output"):
    data = Data(sources=path)
    reader = Reader(data, documents=False)
    return [entry.text for entry in texts_of(reader, data) if entry.role == "pool"], dict(+reader.counts)


LINKED = node("CLIPTextEncode", text=["s", 0], clip=["4", 1])
FLUX = node("CLIPTextEncodeFlux", clip_l="fox, snow", t5xxl="A fox in snow.", guidance=3.5, clip=["4", 1])


@pytest.mark.parametrize(
    ("chunks", "prompts"),
    [
        ({"prompt": graph("a (red:1.4) fox\nat dusk", "blurry")}, ["a (red:1.4) fox\nat dusk", "blurry"]),
        ({"prompt": graph("雪の中の狐", unused=node("CLIPTextEncode", text="left over"))}, ["雪の中の狐"]),
        ({"prompt": graph(FLUX)}, ["fox, snow", "A fox in snow."]),
        ({"prompt": graph(node("TextEncodeQwenImageEdit", prompt="Add a hat", image=["4", 0]))}, ["Add a hat"]),
        ({"prompt": graph(LINKED, s=node("PrimitiveStringMultiline", value="a fox"))}, ["a fox"]),
        ({"parameters": f"a fox,\nsnow\nNegative prompt: dull,\nugly\n{SETTINGS}"}, ["a fox,\nsnow", "dull,\nugly"]),
        ({"parameters": f"лиса в снегу\n{SETTINGS}\nTemplate: a {{fox|cat}}"}, ["лиса в снегу"]),
        ({"parameters": f"Negative prompt: dull\n{SETTINGS}"}, ["dull"]),
    ],
)
def test_a_picture_gives_the_prompts_that_made_it_without_being_decoded(chunks, prompts, monkeypatch):
    picture("a.PNG", **chunks)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert read()[0] == prompts
    assert read("output/a.PNG") == read("output/*.PNG") == (prompts, {})


def test_pictures_without_a_prompt_are_counted_by_their_cause():
    picture("good.png", prompt=graph("a fox"))
    picture("plain.png")
    picture("photo.jpg")
    picture("written.png", prompt=graph(LINKED, s=node("Wildcards", text="a __animal__", seed=3)))
    picture("cut.png", prompt=graph("a cat")[:50])
    Path("output/empty.png").touch()
    prompts, counts = read()
    assert prompts == ["a fox"]
    assert {reason.split(",")[0]: count for reason, count in counts.items()} == {
        "pictures have no prompt": 1,
        "pictures have no caption and are not PNG files": 1,
        "pictures have a prompt that a node wrote as it ran": 1,
        "pictures are damaged": 2,
    }


def test_a_caption_wins_over_its_own_picture_and_saved_parameters_are_no_caption():
    for name in "abc":
        picture(f"{name}.png", prompt=graph(f"picture {name}"))
    Path("output/a.txt").write_text("caption\nof a")
    Path("output/b.txt").write_bytes(f"a fox\r\nNegative prompt: dull\r\n{SETTINGS}\r\n".encode())
    assert read()[0] == ["caption\nof a", "a fox", "dull", "picture c"]


def test_a_cache_follows_the_pictures_prompts_and_nothing_else_of_them(world):
    picture("a.png", prompt=graph("a fox", "dull"))
    recipe = [world.distill_hidden, "data.sources=output", "data.val_size=0", "cache_dir=cache"]
    first = folder_from("cache", *recipe)
    picture("plain.png")
    assert folder_from("cache", *recipe) == first
    picture("day 2/b.png", parameters=f"a cat\nNegative prompt: dull\n{SETTINGS}")
    assert "1 new" in run("cache", *recipe)
    assert [Path(example["source"]).name for example in inspected(*recipe)] == ["a.png:1", "a.png:2", "b.png:1"]


def test_a_run_resumes_after_a_prompt_was_drawn_again(world):
    picture("a.png", prompt=graph("a fox", "dull"))
    recipe = [world.distill_hidden, "data.sources=output", "data.val_size=0"]
    run(*recipe, "out=whole")
    run(*recipe, "out=parts", "train.stop_at=2")
    picture("b.png", prompt=graph("a fox", "dull"))
    run(*recipe, "out=parts")
    assert_identical("whole", "parts")


def test_an_example_keeps_its_file_when_a_picture_without_a_prompt_goes(world):
    picture("a.png")
    picture("b.png", prompt=graph("a fox"))
    recipe = [world.distill_hidden, "data.sources=output", "data.val_size=0", "cache_dir=cache"]
    before = inspected(*recipe)
    Path("output/a.png").unlink()
    assert inspected(*recipe) == before


def test_a_caption_about_steps_is_whole():
    picture("a.png")
    Path("output/a.txt").write_text("a recipe card\nSteps: 3, then bake")
    assert read()[0] == ["a recipe card\nSteps: 3, then bake"]


def test_a_folder_of_pictures_without_prompts_says_so(world):
    picture("plain.png")
    assert "1 pictures have no prompt" in refusal(world.distill_hidden, "data.sources=output")
    assert "holds no file that we read" in refusal(world.sft, "data.sources=output")
