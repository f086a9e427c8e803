"""The families of image and video models that the node serves, and how ComfyUI reads a prompt for each.

A run has no ComfyUI to ask, so this is a table. The node checks it against the real one each time that it loads.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    title: str
    types: tuple[str, ...]  # its names in ComfyUI's loaders
    pipelines: str  # a pattern for its classes in diffusers
    model_type: str  # its encoder's, in transformers
    # In `comfy.text_encoders`: the module, the function that gives the model's class, and the tokenizer's class.
    classes: tuple[str, str, str]
    key: str  # the encoder's name in both
    beside: tuple[str, ...] = ()  # the other encoders
    is_bare: bool = True  # whether the encoder gets the prompt as it is typed, or else as the pipeline wraps it
    padded_to: int = 0  # at least, with padding that has no mask
    needs_sentencepiece: bool = False  # whether ComfyUI takes its tokenizer from the encoder's file


PIXART = ("pixart_t5", "pixart_te", "PixArtTokenizer")
FAMILIES = (
    Family(
        "Flux.1", ("flux",), "Flux.*", "t5", ("flux", "flux_clip", "FluxTokenizer"), "t5xxl", ("clip_l",), padded_to=256
    ),
    Family(
        "SD3",
        ("sd3",),
        "StableDiffusion3.*",
        "t5",
        ("sd3_clip", "sd3_clip", "SD3Tokenizer"),
        "t5xxl",
        ("clip_l", "clip_g"),
        padded_to=77,
    ),
    Family("Chroma", ("chroma",), "Chroma.*", "t5", PIXART, "t5xxl"),
    Family("PixArt", ("pixart",), "PixArt.*", "t5", PIXART, "t5xxl"),
    Family("LTX", ("ltxv",), "LTX.*", "t5", ("lt", "ltxv_te", "LTXVT5Tokenizer"), "t5xxl"),
    Family("Wan", ("wan",), "Wan.*", "umt5", ("wan", "te", "WanT5Tokenizer"), "umt5xxl", needs_sentencepiece=True),
    Family(
        "Lumina 2",
        ("lumina2",),
        "Lumina2.*",
        "gemma2",
        ("lumina2", "te", "LuminaTokenizer"),
        "gemma2_2b",
        needs_sentencepiece=True,
    ),
    Family(
        "Z-Image",
        ("lumina2", "z_image"),
        "ZImagePipeline",
        "qwen3",
        ("z_image", "te", "ZImageTokenizer"),
        "qwen3_4b",
        is_bare=False,
    ),
    Family(
        "Qwen-Image",
        ("qwen_image",),
        "QwenImagePipeline",
        "qwen2_5_vl_text",
        ("qwen_image", "te", "QwenImageTokenizer"),
        "qwen25_7b",
        is_bare=False,
    ),
    Family(
        "Flux.2 klein",
        ("flux2",),
        "Flux2KleinPipeline",
        "qwen3",
        ("flux", "klein_te", "KleinTokenizer"),
        "qwen3_4b",
        is_bare=False,
    ),
)
BY_TITLE = {family.title: family for family in FAMILIES}
TYPES = list(dict.fromkeys(name for family in FAMILIES for name in family.types))


def of_pipeline(kind: str, model_type: str) -> Family | None:
    """`kind` is the pipeline's class, and `model_type` that of the encoder which is replaced."""
    return next((f for f in FAMILIES if f.model_type == model_type and re.fullmatch(f.pipelines, kind)), None)


def of_type(name: str, model_type: str) -> Family | None:
    """ComfyUI has one type for Lumina 2 and Z-Image, and tells them apart by their encoders."""
    return next((f for f in FAMILIES if f.model_type == model_type and name in f.types), None)


def template_around(ids: list[int], empty: list[int]) -> tuple[int, int]:
    """How many of a text's ids stand before the prompt's own, and how many after. `empty` has the empty prompt's.

    The first token is an attention sink, and never counts as the prompt's own.
    """
    before = next((place for place, token in enumerate(empty) if token != ids[place]), len(empty))
    return max(before, 1), len(empty) - before
