"""Saving the exported stand-in for a teacher. Its code is in models/modeling_stillhouse.py."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NotRequired

from pydantic import Field
from safetensors.torch import save_file
from typing_extensions import TypedDict

from stillhouse import console
from stillhouse.files.stored_json import Size
from stillhouse.models import hub, loading, tower
from stillhouse.models.modeling_stillhouse import (
    Adapter,
    AdapterShape,
    Bridge,
    StillhouseConfig,
    StillhouseEncoder,
)
from stillhouse.models.public_names import public_name, without_origin
from stillhouse.targets.outputs import outputs_of
from stillhouse.targets.pipeline.parts import INDEX, Parts
from stillhouse.targets.pipeline.recorder import numbers_of
from stillhouse.targets.schema import MOST_LAYERS, Layer
from stillhouse.tasks.distill_hidden.recipe import MOST_NEIGHBOURS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

VERSION = 2
PIPELINE = "pipeline"  # the folder of an export with the small files of a local pipeline, which `encode` needs
ALLOWED_IN_A_CONFIG = {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache"}
WIDTH_NAMES = ("hidden_size", "d_model", "n_embd")


class Shape(TypedDict):
    layers: list[Layer]
    student_width: Size
    teacher_width: Size
    width: Size
    attention_blocks: Annotated[int, Field(ge=0, le=MOST_LAYERS)]
    max_len: Size
    neighbours: NotRequired[Annotated[int, Field(ge=0, le=MOST_NEIGHBOURS)]]
    padding_width: NotRequired[Annotated[int, Field(ge=0, le=64)]]
    padding_map: NotRequired[bool]


def assemble(
    student: PreTrainedModel, adapters: dict[str, Adapter], targets: dict[str, Any], bridge: Bridge | None
) -> StillhouseEncoder:
    config = encoder_config(student, {name: adapter.shape for name, adapter in adapters.items()}, targets)
    if not bridge and (context := loading.context_length(student.config)):
        config.reading["max_len"] = min(config.reading["max_len"], context)
    config.bridge = bridge and {"context": bridge.context}
    encoder = StillhouseEncoder(config, student, **adapters)
    encoder.bridge = bridge
    return encoder


def save_encoder(
    folder: Path, encoder: StillhouseEncoder, tokenizer: PreTrainedTokenizerFast, targets: dict[str, Any]
) -> None:
    student, encoder.tokenizer = encoder.student, tokenizer
    if "pipeline" in targets:
        _copy_text_parts(targets["pipeline"]["name"], folder / PIPELINE)
    if type(student).__module__.startswith("transformers."):
        encoder.save_pretrained(folder)
        return
    # A student with code of its own keeps that in its folder.
    encoder.save_bridge(folder)
    encoder.config.save_pretrained(folder)
    student.save_pretrained(folder / "student")
    tokenizer.save_pretrained(folder / "tokenizer")
    for name in encoder.config.adapters:
        weights = encoder.get_submodule(name).state_dict()
        save_file({key: x.contiguous() for key, x in weights.items()}, folder / f"{name}.safetensors")


def _copy_text_parts(name: str, folder: Path) -> None:
    """A pipeline from the hub can be fetched again, so only a local one is copied."""
    if (Path(name) / INDEX).is_file():
        Parts(name, Path(name)).copy_text_parts(folder)
    elif "/" not in name or hub.is_a_path(name):
        console.warn(
            f"the pipeline is not at {name}. The export works in a pipeline, but its `encode` needs that one's "
            "small files: export it again with teacher.pipeline=FOLDER"
        )


def _without_generation_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers refuses to save a config that has one, such as BART's `forced_eos_token_id`."""
    from transformers import GenerationConfig

    refused = GenerationConfig().to_dict().keys() - ALLOWED_IN_A_CONFIG
    return {name: value for name, value in settings.items() if name not in refused}


def encoder_config(
    student: PreTrainedModel, shapes: dict[str, AdapterShape], targets: dict[str, Any]
) -> StillhouseConfig:
    if pipeline := targets.get("pipeline"):
        teacher = pipeline["teacher"]
        place = {key: pipeline[key] for key in ("revision", "component", "arguments")}
        pipeline = {"name": public_name(pipeline["name"]), **place}
    else:
        teacher = numbers_of(teacher_config(targets["teacher"]["config"]) or student.config)
        teacher |= {name: shapes["adapter"].teacher_width for name in WIDTH_NAMES if name in teacher}
    return StillhouseConfig(
        format_version=VERSION,
        teacher=_without_generation_settings(teacher),
        reading=asdict(outputs_of(targets)),
        adapters={name: asdict(shape) for name, shape in shapes.items()},
        student={
            "module": type(student).__module__,
            "class": type(student).__name__,
            "config_module": type(student.config).__module__.removeprefix("transformers."),
            "config_class": type(student.config).__name__,
            "config": without_origin(student.config.to_diff_dict(), "dtype"),
            "attention": loading.plain_attention(student.config),
        },
        pipeline=pipeline,
        template=targets["prompts"]["template"],
    )


def teacher_config(settings: dict[str, Any] | None) -> PreTrainedConfig | None:
    from transformers import CONFIG_MAPPING

    with suppress(Exception):  # a cache may be anyone's, and config classes raise several exception types
        config = CONFIG_MAPPING[settings["model_type"]].from_dict(settings) if settings else None
        return config if config and tower.depth(config) <= MOST_LAYERS else None
    return None
