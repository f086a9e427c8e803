"""Saving and loading the exported stand-in for a teacher. Its code is in models/modeling_stillhouse.py."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from stillhouse import storage
from stillhouse.errors import UserError
from stillhouse.models import loading
from stillhouse.models.modeling_stillhouse import (
    Adapter,
    AdapterShape,
    Bridge,
    Reading,
    StillhouseConfig,
    StillhouseEncoder,
)
from stillhouse.models.tokenizer import PromptFormat, enough_of, load_tokenizer
from stillhouse.recipe.schema import Pretrained, Teacher
from stillhouse.targets.pipeline.observer import Observer
from stillhouse.targets.pipeline.recorder import numbers_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

VERSION = 2
ALLOWED_IN_A_CONFIG = {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache"}
WIDTH_NAMES = ("hidden_size", "d_model", "n_embd")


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
        pipeline = {key: pipeline[key] for key in ("name", "revision", "component", "arguments")}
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
            "config": {key: value for key, value in student.config.to_diff_dict().items() if key != "dtype"},
            "attention": loading.plain_attention(student.config),
        },
        pipeline=pipeline,
        template=targets["prompts"]["template"],
    )


def teacher_config(settings: dict[str, Any] | None) -> PreTrainedConfig | None:
    from transformers import CONFIG_MAPPING

    if settings and settings["model_type"] in CONFIG_MAPPING:
        return CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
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
    settings = storage.read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    is_ours = settings.get("model_type") == StillhouseConfig.model_type
    if not (is_ours or (folder / "encoder.json").is_file()):
        raise UserError(f"{folder} holds no encoder; pass the model/ folder of a finished distill_hidden run")
    if is_ours:
        storage.check_version({"version": settings["format_version"]}, VERSION, folder)
    loading.hide_progress_bars()
    if is_ours and not (folder / "student").is_dir():
        encoder, tokenizer_folder = StillhouseEncoder.from_pretrained(folder, dtype=dtype), folder
    else:
        encoder, tokenizer_folder = _from_parts(folder, is_ours, dtype, trust_remote_code), folder / "tokenizer"
    if (tokenizer_folder / "tokenizer_config.json").is_file():  # a saved pipeline may have it in another folder
        config = encoder.config if tokenizer_folder == folder else None
        encoder.tokenizer = load_tokenizer(tokenizer_folder, trust_remote_code=trust_remote_code, config=config)
        encoder.prompts = Prompts(encoder.config, encoder.tokenizer)
    return encoder.to(device).eval().requires_grad_(False)


def _from_parts(folder: Path, has_config: bool, dtype: torch.dtype, trust_remote_code: bool) -> StillhouseEncoder:
    spec = Pretrained(name=str(folder), trust_remote_code=trust_remote_code)
    student = loading.load_tower(folder / "student", spec, dtype)
    if has_config:
        config = StillhouseConfig.from_pretrained(folder)
    else:
        meta = storage.read_json(folder / "encoder.json")
        storage.check_version(meta, 1, folder)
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

    @property
    def max_len(self) -> int:
        return self.config.reading["max_len"]

    @cached_property
    def _observer(self) -> Observer:
        name, revision, component, arguments = map(
            self.config.pipeline.get, ("name", "revision", "component", "arguments")
        )
        return Observer(Teacher(pipeline=name, revision=revision, component=component, pipeline_args=arguments))

    def __call__(self, texts: list[str]) -> list[tuple[Tensor, int, Tensor | slice]]:
        reading = Reading(**self.config.reading)
        if self.config.pipeline:
            examples = (self._observer.prompt(enough_of(text, reading.max_len)) for text in texts)
            return [(example.ids, example.masked, example.positions) for example in examples]
        prompts = PromptFormat(self.tokenizer, self.config.template, reading.max_len, reading.padding)
        return [(torch.tensor(ids), masked, slice(None)) for ids, masked, _ in prompts(texts)]
