"""Loading an exported encoder, with what it takes to encode a text as training did."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from safetensors.torch import load_file
from torch import Tensor
from typing_extensions import TypedDict

from stillhouse.errors import UserError
from stillhouse.files import storage, stored_json
from stillhouse.migrations import first_encoders
from stillhouse.models import loading, own_code
from stillhouse.models.modeling_stillhouse import (
    Adapter,
    AdapterShape,
    Outputs,
    StillhouseConfig,
    StillhouseEncoder,
)
from stillhouse.models.refusing import refusing
from stillhouse.models.tokenizer import PromptFormat, enough_of, load_tokenizer
from stillhouse.recipe.model import Pretrained
from stillhouse.recipe.teacher import Teacher
from stillhouse.targets.pipeline.observer import Observer
from stillhouse.targets.schema import OutputFields, PipelinePlace
from stillhouse.tasks.distill_hidden.encoder import PIPELINE, VERSION, Shape

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class Settings(TypedDict):
    """What we read ourselves of an encoder's config.json."""

    reading: OutputFields
    adapters: dict[Literal["adapter", "pooler"], Shape]
    pipeline: PipelinePlace | None
    template: str | None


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
    if not (is_ours or (folder / first_encoders.SETTINGS).is_file()):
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
    config = StillhouseConfig.from_pretrained(folder) if has_config else first_encoders.config_of(folder, student)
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
        outputs = Outputs(**self.config.reading)
        if self.config.pipeline:
            examples = (self._observer.prompt(enough_of(text, outputs.max_len)) for text in texts)
            return [(example.ids, example.masked, example.positions) for example in examples]
        prompts = PromptFormat(self.tokenizer, self.config.template, outputs.max_len, outputs.padding)
        return [(torch.tensor(ids), masked, slice(None)) for ids, masked, _ in prompts(texts)]
