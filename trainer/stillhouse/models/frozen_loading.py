"""Opening a frozen model of any size, so that it computes on the device."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor

from stillhouse.errors import UserError
from stillhouse.models import frozen, loading, locate, own_code, stored_weights, weight_sets
from stillhouse.models.frozen import Parts
from stillhouse.models.modeling_stillhouse import Layer
from stillhouse.models.one_file import matching
from stillhouse.models.refusing import refusing
from stillhouse.models.stored_weights import Stored
from stillhouse.models.streaming import Stream
from stillhouse.recipe.model import Pretrained

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Wanted:
    """A model, and what a job wants of it."""

    kind: Any  # the transformers class that loads it
    folder: Path
    spec: Pretrained
    dtype: torch.dtype
    read: Sequence[Layer]  # its hidden states
    with_head: bool

    def skeleton(self) -> tuple[PreTrainedModel, Parts]:
        """It needs only the config."""
        config = loading.load_config(self.folder, self.spec)
        with refusing(f"{self.spec.name}: cannot load the model"), own_code.naming_it(self.folder):
            model = frozen.without_weights(self.kind, config, self.dtype, self.spec.trust_remote_code)
        return model, self._cut(model)

    def open(self, device: torch.device) -> tuple[PreTrainedModel, Parts, Stream]:
        """Of the parts, none is on the device yet. A model that stays quantized is there whole, and has none."""
        config = loading.load_config(self.folder, self.spec)
        if self.spec.weights_file:
            return self._from_files(device)
        if self.spec.quantize or loading.is_quantized(config):
            return self._whole(self._by_transformers(self.dtype, device_map={"": device}), device)
        if getattr(config, "quantization_config", None):
            model = self._by_transformers(self.dtype)
            if getattr(model, "is_quantized", False):
                return self._whole(model.to(device), device)
        elif (self.folder / locate.ADAPTER_CONFIG).is_file():
            model = self._by_transformers("auto")  # in their own type, the weights are only mapped from their files
        else:
            return self._from_files(device)
        parts, stored = self._cut(model), _taken_out(model, self.dtype)
        return model, parts, Stream(model, parts, stored, device)

    def _by_transformers(self, dtype: torch.dtype | str, **placement: object) -> PreTrainedModel:
        return loading.load_as(self.kind, self.folder, self.spec, dtype, **placement).eval().requires_grad_(False)

    def _whole(self, model: PreTrainedModel, device: torch.device) -> tuple[PreTrainedModel, Parts, Stream]:
        self._cut(model)
        none = Parts([], [], [], [], [])
        return model, none, Stream(model, none, {}, device)

    def _cut(self, model: PreTrainedModel) -> Parts:
        parts = frozen.parts_of(model, self.read, self.with_head)
        frozen.skip_unread_layers(model, parts)
        return parts

    def _from_files(self, device: torch.device) -> tuple[PreTrainedModel, Parts, Stream]:
        model, parts = self.skeleton()
        stored = self.stored(model, parts)
        lacking = {name: weight for name, weight in model.named_parameters() if name not in stored}
        not_read = frozen.weights_in(model, [*parts.skipped, *parts.unused])
        loading.require_none_missing(lacking.keys() - not_read.keys(), model, self.spec)
        # A pipeline still runs the head of its encoder, and throws the logits away.
        stored |= {name: partial(torch.zeros, x.shape, dtype=x.dtype) for name, x in lacking.items()}
        with suppress(UserError):  # transformers too passes over a missing or malformed file
            model.generation_config = loading.load_generation_config(self.folder / "generation_config.json")
        return model, parts, Stream(model, parts, stored, device)

    def stored(self, model: PreTrainedModel, parts: Parts) -> Stored:
        if self.spec.weights_file:
            return matching.stored_in(self.spec.weights_file, model, parts)
        named = getattr(model.config, "transformers_weights", None)
        with refusing(f"{self.spec.name}: cannot load the model"):
            in_files = stored_weights.in_files(weight_sets.files_to_load(self.folder, named))
            return stored_weights.as_named_in(model, in_files)


def _taken_out(model: PreTrainedModel, dtype: torch.dtype) -> Stored:
    """Leaves the model as `frozen.without_weights` would give it."""
    weights: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    reads = {weight: weight.detach for weight in weights.values()}
    for name in weights:
        set_module_tensor_to_device(model, name, "meta", dtype=dtype)
    frozen.widen_as_declared(model, dtype)
    return {name: reads[weight] for name, weight in weights.items()}
