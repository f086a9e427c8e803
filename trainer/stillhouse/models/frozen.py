"""A frozen model without its weights, and the parts of it that a job runs."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from stillhouse.models import loading, tower
from stillhouse.models.modeling_stillhouse import BEFORE_NORM, LAST, Layer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Parts:
    """A model's large modules, by name. Each goes to the device in one piece."""

    layers: list[str]
    embeddings: list[str]  # the input's first
    head: list[str]  # nothing, unless its logits are wanted
    unused: list[str]  # what a job need not run, such as a vision tower
    skipped: list[str]  # the layers after the deepest that is read

    @property
    def used(self) -> list[str]:
        return [*self.layers, *self.embeddings, *self.head]


def without_weights(
    kind: Any, config: PreTrainedConfig, dtype: torch.dtype, trust_remote_code: bool
) -> PreTrainedModel:
    """The model that `kind.from_pretrained` would give, with its parameters on the meta device."""
    from accelerate import init_empty_weights

    options = {"dtype": dtype, "attn_implementation": loading.plain_attention(config)}
    with init_empty_weights(include_buffers=False):
        if hasattr(kind, "from_config"):  # only the Auto classes have it
            model = kind.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, **options)
        else:
            model = kind._from_config(copy.deepcopy(config), **options)
    widen_as_declared(model, dtype)
    return model.eval().requires_grad_(False)


def widen_as_declared(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """A model's class may want some weights in fp32, as T5's does for the end of its feed-forward block in fp16."""
    for pattern, wider in model._get_dtype_plan(dtype).items():
        for name, weight in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name):
                weight.data = weight.data.to(wider)


def parts_of(model: PreTrainedModel, read: Sequence[Layer], with_head: bool) -> Parts:
    """`read` has the hidden states that are wanted."""
    text = loading.tower_of(model)
    names = {module: name for name, module in model.named_modules()}
    layers = [names[layer] for layer in _layers_in(text)]
    deepest = _layers_needed(text, read, len(layers))
    outside = [names[module] for module in _beside(text, model)]
    head = names[model.get_output_embeddings()] if with_head else ""
    with_the_head = [name for name in outside if f"{head}.".startswith(f"{name}.")]
    return Parts(
        layers=layers[:deepest],
        embeddings=[names[table] for table in _token_tables(text)],
        head=with_the_head,
        unused=[name for name in outside if name not in with_the_head],
        skipped=layers[deepest:],
    )


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else _layers_in(child)


def _token_tables(text: PreTrainedModel) -> list[nn.Module]:
    """T5 has its embedding under two names, and Gemma 3n has a second and larger one."""
    first, in_layers = text.get_input_embeddings(), {part for layer in _layers_in(text) for part in layer.modules()}
    tables = (table for table in text.modules() if isinstance(table, nn.Embedding) and table not in {first, *in_layers})
    return [first, *(table for table in tables if math.isclose(len(table.weight), len(first.weight), rel_tol=0.01))]


def _beside(text: nn.Module, module: nn.Module) -> Iterator[nn.Module]:
    """The largest modules that are not in `text` and do not hold it."""
    for child in module.children() if module is not text else ():
        yield from _beside(text, child) if text in child.modules() else [child]


def _layers_needed(text: PreTrainedModel, read: Sequence[Layer], count: int) -> int:
    """All of them, unless the model declares that `hidden_states[k]` comes out of its k-th layer. Mamba's do not."""
    recorder = text.can_record_outputs.get("hidden_states")
    is_declared = recorder is not None and getattr(recorder, "capture_initial_hidden_state", True)
    if not is_declared or count != tower.depth(text.config) or {LAST, BEFORE_NORM} & set(read):
        return count
    return max(1, *(int(layer) % (count + 1) for layer in read))


def skip_unread_layers(model: PreTrainedModel, parts: Parts) -> None:
    """Each hands on what the last real layer put out, so the model's own code and numbering still hold."""
    if not parts.skipped:
        return
    held: dict[str, object] = {}
    model.get_submodule(parts.layers[-1]).register_forward_hook(lambda _, __, output: held.update(output=output))
    model.get_submodule(parts.skipped[-1]).register_forward_hook(lambda *_: held.clear())
    for name in parts.skipped:
        model.get_submodule(name).forward = lambda *_, **__: held["output"]


def weights_in(model: nn.Module, parts: Sequence[str]) -> dict[str, nn.Parameter]:
    return {
        name: parameter
        for part in parts
        for name, parameter in model.get_submodule(part).named_parameters(part, remove_duplicate=False)
    }


def bytes_of(model: PreTrainedModel, parts: Sequence[str]) -> int:
    """Tied weights count once."""
    tied = model.all_tied_weights_keys
    return sum({tied.get(name, name): weight.nbytes for name, weight in weights_in(model, parts).items()}.values())


def largest(model: PreTrainedModel, parts: Sequence[str]) -> int:
    return max((bytes_of(model, [part]) for part in parts), default=0)
