"""The exported stand-in for a teacher: a student with its adapter."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from stillhouse import storage
from stillhouse.errors import UserError
from stillhouse.models.loading import load_tower
from stillhouse.models.tokenizer import PromptFormat, load_tokenizer
from stillhouse.models.tower import layer_states
from stillhouse.recipe.schema import Pretrained
from stillhouse.tasks.distill_hidden.adapter import Adapter, AdapterShape

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.modeling_outputs import BaseModelOutput

VERSION = 1
ENCODE_BATCH = 32


class Encoder(nn.Module):
    """Has the `config`, `dtype`, `device` and outputs that a diffusers pipeline expects of its `text_encoder`."""

    def __init__(
        self, student: PreTrainedModel, adapter: Adapter, prompts: PromptFormat, teacher: dict[str, Any]
    ) -> None:
        super().__init__()
        self.student, self.adapter, self.prompts, self.teacher = student, adapter, prompts, teacher
        self.tokenizer = prompts.tokenizer
        self.config = _teacher_config(teacher["config"]) or copy.deepcopy(student.config)
        self.config.hidden_size = adapter.shape.teacher_width

    @property
    def dtype(self) -> torch.dtype:
        return self.student.dtype

    @property
    def device(self) -> torch.device:
        return self.student.device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Encoder:
        """`.half()` and `.to(dtype)` leave the adapter in fp32: 16 bits are too few for its statistics."""
        self.student._apply(fn)
        self.adapter.to(self.student.device)
        return self

    def _predict(self, ids: list[Tensor], masked: list[int]) -> list[Tensor]:
        features = layer_states(self.student, ids, masked, self.adapter.shape.layers, self.device)
        lengths = [len(row) for row in ids]
        return list(self.adapter(torch.cat(features), lengths).to(self.dtype).split(lengths))

    @torch.no_grad()
    def encode(self, texts: list[str] | str) -> list[Tensor]:
        """One [L, D] tensor per text, after the cache's template and max_len."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        outputs = []
        for start in range(0, len(texts), ENCODE_BATCH):
            ids, masked, _ = zip(*self.prompts(texts[start : start + ENCODE_BATCH]), strict=True)
            outputs += self._predict([torch.tensor(row) for row in ids], list(masked))
        return outputs

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **_: object,
    ) -> BaseModelOutput | tuple[Tensor | tuple[Tensor | None, ...], ...]:
        """Maps ids [B, L] to an output whose `last_hidden_state` is [B, L, D].

        Masked positions are zero, unless the adapter was trained on padded prompts.
        """
        from transformers.modeling_outputs import BaseModelOutput

        mask = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool().cpu()
        kept = mask if self.prompts.padding == "none" else torch.ones_like(mask)
        masked = (~mask).sum(1).tolist() if self.prompts.padding == "masked" else [0] * len(mask)
        rows = [i for i in range(len(kept)) if kept[i].any()]
        states = torch.zeros(*input_ids.shape, self.adapter.shape.teacher_width, dtype=self.dtype, device=self.device)
        if rows:
            ids = [input_ids[i].cpu()[kept[i]] for i in rows]
            states[kept.to(self.device)] = torch.cat(self._predict(ids, [masked[i] for i in rows]))
        hidden_states = self._by_layer(states) if output_hidden_states else None
        output = BaseModelOutput(last_hidden_state=states, hidden_states=hidden_states)
        return output.to_tuple() if return_dict is False else output

    def _by_layer(self, states: Tensor) -> tuple[Tensor | None, ...]:
        """The teacher's `hidden_states`, with None for each layer that was not learned."""
        layers = self.teacher["layers"]
        by_layer: list[Tensor | None] = [None] * (self.teacher["depth"] + 1)
        for layer, part in zip(layers, states.chunk(len(layers), -1), strict=True):
            by_layer[layer] = part
        return tuple(by_layer)

    def save(self, folder: Path) -> None:
        self.student.save_pretrained(folder / "student")
        self.tokenizer.save_pretrained(folder / "tokenizer")
        save_file(
            {name: tensor.contiguous() for name, tensor in self.adapter.state_dict().items()},
            folder / "adapter.safetensors",
        )
        prompts = {name: getattr(self.prompts, name) for name in ("template", "max_len", "padding")}
        meta = {"version": VERSION, "adapter": asdict(self.adapter.shape), "prompts": prompts, "teacher": self.teacher}
        storage.write_json(folder / "encoder.json", meta)


def _teacher_config(settings: dict[str, Any] | None) -> PreTrainedConfig | None:
    from transformers import CONFIG_MAPPING

    if settings and settings["model_type"] in CONFIG_MAPPING:
        return CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    return None


def load_encoder(
    folder: str | Path,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    trust_remote_code: bool = False,
) -> Encoder:
    """Loads the `model/` folder of a distill_hidden run, or that of the run folder given."""
    folder = Path(folder).expanduser()
    if (folder / "model").is_dir():
        folder = folder / "model"
    if not (folder / "encoder.json").is_file():
        raise UserError(f"{folder} has no encoder.json; pass the model/ folder of a finished distill_hidden run")
    meta = storage.read_json(folder / "encoder.json")
    storage.check_version(meta, VERSION, folder)
    adapter = Adapter(AdapterShape(**meta["adapter"]))
    adapter.load_state_dict(load_file(folder / "adapter.safetensors"))
    student = load_tower(folder / "student", Pretrained(name=str(folder), trust_remote_code=trust_remote_code), dtype)
    tokenizer = load_tokenizer(folder / "tokenizer", trust_remote_code=trust_remote_code)
    prompts = PromptFormat(tokenizer, **meta["prompts"])
    return Encoder(student, adapter, prompts, meta["teacher"]).to(device).eval().requires_grad_(False)
