"""Saving and loading the exported stand-in for a teacher. Its code is in models/modeling_stillhouse.py."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import torch
from pydantic import Field
from safetensors.torch import load_file, save_file
from torch import Tensor
from typing_extensions import TypedDict

from stillhouse import storage, stored_json
from stillhouse.errors import UserError
from stillhouse.models import loading, own_code, tower
from stillhouse.models.modeling_stillhouse import (
    Adapter,
    AdapterShape,
    Bridge,
    Reading,
    StillhouseConfig,
    StillhouseEncoder,
)
from stillhouse.models.public_names import public_name, without_origin
from stillhouse.models.refusing import refusing
from stillhouse.models.tokenizer import PromptFormat, enough_of, load_tokenizer
from stillhouse.recipe.schema import Pretrained, Teacher
from stillhouse.stored_json import Size
from stillhouse.targets.pipeline.observer import Observer
from stillhouse.targets.pipeline.parts import INDEX, Parts
from stillhouse.targets.pipeline.recorder import numbers_of
from stillhouse.targets.schema import MOST_LAYERS, Layer, PipelinePlace, PromptSettings, ReadingFields, TeacherFacts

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


class Settings(TypedDict):
    """What we read ourselves of an encoder's config.json."""

    reading: ReadingFields
    adapters: dict[Literal["adapter", "pooler"], Shape]
    pipeline: PipelinePlace | None
    template: str | None


class FirstSettings(TypedDict):
    adapter: Shape
    teacher: TeacherFacts
    prompts: PromptSettings


def reading_of(targets: dict[str, Any]) -> Reading:
    """`targets` is the part of a cache's meta.json that a run keeps."""
    if "pipeline" in targets:
        return Reading(**targets["pipeline"]["reading"])
    teacher, prompts = targets["teacher"], targets["prompts"]
    return Reading(teacher["layers"], teacher["depth"], prompts["padding"], prompts["max_len"])


def save_encoder(
    folder: Path,
    student: PreTrainedModel,
    adapters: dict[str, Adapter],
    tokenizer: PreTrainedTokenizerFast,
    targets: dict[str, Any],
    bridge: Bridge | None,
) -> None:
    config = _config(student, {name: adapter.shape for name, adapter in adapters.items()}, targets)
    if not bridge and (context := loading.context_length(student.config)):
        config.reading["max_len"] = min(config.reading["max_len"], context)
    config.bridge = bridge and {"context": bridge.context}
    encoder = StillhouseEncoder(config, student, **adapters)
    encoder.tokenizer, encoder.bridge = tokenizer, bridge
    if (pipeline := targets.get("pipeline")) and (Path(pipeline["name"]) / INDEX).is_file():
        Parts(pipeline["name"], Path(pipeline["name"])).copy_text_parts(folder / PIPELINE)
    if type(student).__module__.startswith("transformers."):
        encoder.save_pretrained(folder)
        return
    # A student with code of its own keeps that in its folder, as in format version 1.
    encoder.save_bridge(folder)
    config.save_pretrained(folder)
    student.save_pretrained(folder / "student")
    tokenizer.save_pretrained(folder / "tokenizer")
    for name, adapter in adapters.items():
        save_file({key: x.contiguous() for key, x in adapter.state_dict().items()}, folder / f"{name}.safetensors")


def _without_generation_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """transformers refuses to save a config that has one, such as BART's `forced_eos_token_id`."""
    from transformers import GenerationConfig

    refused = GenerationConfig().to_dict().keys() - ALLOWED_IN_A_CONFIG
    return {name: value for name, value in settings.items() if name not in refused}


def _config(student: PreTrainedModel, shapes: dict[str, AdapterShape], targets: dict[str, Any]) -> StillhouseConfig:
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
        reading=asdict(reading_of(targets)),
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


def load_encoder(
    folder: str | Path,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
) -> StillhouseEncoder:
    """Loads the `model/` folder of a distill_hidden run, or that of the run folder given."""
    folder = Path(folder).expanduser()
    if (folder / "model").is_dir():
        folder = folder / "model"
    config_file = folder / "config.json"
    settings = storage.read_json(config_file, dict[str, Any], VERSION) if config_file.is_file() else {}
    is_ours = settings.get("model_type") == StillhouseConfig.model_type
    if not (is_ours or (folder / "encoder.json").is_file()):
        raise UserError(f"{folder} holds no encoder; pass the model/ folder of a finished distill_hidden run")
    if is_ours:
        stored_json.require(settings, Settings, config_file)
    loading.hide_progress_bars()
    own_code.refuse_importing_adapter(folder)
    with refusing(f"{folder}: cannot load the encoder"):
        if is_ours and not (folder / "student").is_dir():
            encoder, tokenizer_folder = _whole(folder, dtype), folder
        else:
            encoder, tokenizer_folder = _from_parts(folder, is_ours, dtype, trust_remote_code), folder / "tokenizer"
        encoder.eval().requires_grad_(False)
        with suppress(OverflowError):
            encoder(torch.zeros(1, 1, dtype=torch.long))  # some settings are first read here
    if (tokenizer_folder / "tokenizer_config.json").is_file():  # a saved pipeline may have it in another folder
        config = encoder.config if tokenizer_folder == folder else None
        encoder.tokenizer = load_tokenizer(tokenizer_folder, trust_remote_code=trust_remote_code, config=config)
        encoder.prompts = Prompts(encoder.config, encoder.tokenizer, folder / PIPELINE, _known_ids(encoder))
    return encoder.to(device)


def _known_ids(encoder: StillhouseEncoder) -> float:
    """How many of the teacher's tokens it has a row for."""
    tables: list[Any] = [] if encoder.bridge else [encoder.get_input_embeddings().weight]
    tables += [encoder.adapter.token_table] if encoder.adapter and encoder.adapter.shape.token_width else []
    return min(map(len, tables), default=math.inf)


def _whole(folder: Path, dtype: torch.dtype) -> StillhouseEncoder:
    encoder, report = StillhouseEncoder.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{folder} lacks {len(missing)} weights that its config needs, such as {missing[0]}")
    return encoder


def _from_parts(folder: Path, has_config: bool, dtype: torch.dtype, trust_remote_code: bool) -> StillhouseEncoder:
    spec = Pretrained(name=str(folder), trust_remote_code=trust_remote_code)
    own_code.require_trust(folder / "student", trust_remote_code)
    student = loading.load_tower(folder / "student", spec, dtype)
    if has_config:
        config = StillhouseConfig.from_pretrained(folder)
    else:
        meta = storage.read_json(folder / "encoder.json", FirstSettings, 1)
        config = _config(student, {"adapter": AdapterShape(**meta["adapter"])}, meta)
        config.strict = False  # release 0.1.0 gives None for a layer that it did not learn, and takes any length
    adapters = {name: Adapter(AdapterShape(**shape)) for name, shape in config.adapters.items()}
    for name, adapter in adapters.items():
        adapter.load_state_dict(load_file(folder / f"{name}.safetensors"))
    encoder = StillhouseEncoder(config, student, **adapters)
    encoder.load_bridge(folder)
    return encoder


@dataclass
class Prompts:
    """Formats texts for `encode`, as they were in training."""

    config: StillhouseConfig
    tokenizer: PreTrainedTokenizerFast
    text_parts: Path  # of the pipeline, if the export has them
    known_ids: float

    @property
    def max_len(self) -> int:
        return self.config.reading["max_len"]

    @cached_property
    def _observer(self) -> Observer:
        name, revision, component, arguments = map(
            self.config.pipeline.get, ("name", "revision", "component", "arguments")
        )
        name = str(self.text_parts) if self.text_parts.is_dir() else name
        return Observer(Teacher(pipeline=name, revision=revision, component=component, pipeline_args=arguments))

    def __call__(self, texts: list[str]) -> list[tuple[Tensor, int, Tensor | slice]]:
        inputs = self._inputs(texts)
        for text, (ids, _, _) in zip(texts, inputs, strict=True):
            if ids.max() >= self.known_ids:
                raise UserError(
                    f"{text!r:.60} has the token id {int(ids.max())}, which is beyond the encoder's embedding"
                )
        return inputs

    def _inputs(self, texts: list[str]) -> list[tuple[Tensor, int, Tensor | slice]]:
        reading = Reading(**self.config.reading)
        if self.config.pipeline:
            examples = (self._observer.prompt(enough_of(text, reading.max_len)) for text in texts)
            return [(example.ids, example.masked, example.positions) for example in examples]
        prompts = PromptFormat(self.tokenizer, self.config.template, reading.max_len, reading.padding)
        return [(torch.tensor(ids), masked, slice(None)) for ids, masked, _ in prompts(texts)]
