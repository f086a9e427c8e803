"""Finding the teacher in its file. All is checked from the file's header, before a weight is read."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse.errors import UserError
from stillhouse.models import frozen, loading, tower
from stillhouse.models.frozen import Parts
from stillhouse.models.one_file import from_gguf, from_safetensors
from stillhouse.models.one_file.contents import HEAD, Contents, Weight
from stillhouse.models.refusing import refusing
from stillhouse.models.stored_weights import Stored, with_tied

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Weights = dict[str, Weight]


def stored_in(file: Path, model: PreTrainedModel, parts: Parts) -> Stored:
    """Under the model's names. It may lack only what the job does not run."""
    contents, faults, fitting = _contents(file, loading.tower_of(model)), [], {}
    for prefix, weights in contents.models.items():
        if fault := next(_faults(weights, model, parts), None):
            faults.append(fault)
        else:
            fitting[prefix] = weights
    if len(fitting) > 1:
        raise UserError(f"teacher.weights: {file} has several models that fit, under {' and '.join(fitting)}")
    if not fitting:
        reason = "; ".join([f"it has {contents.description}", *faults])
        raise UserError(f"teacher.weights: {file} cannot be the teacher, which is {_describe(model)}: {reason}")
    (weights,) = fitting.values()
    return _readers(weights, model)


def _contents(file: Path, text: PreTrainedModel) -> Contents:
    with refusing(f"teacher.weights: {file} is damaged, or was not downloaded whole"):
        if file.suffix.lower() == ".gguf":
            return from_gguf.contents(file, text)
        return from_safetensors.contents(file, [name for name in text.state_dict() if ".0." in name])


def _describe(model: PreTrainedModel) -> str:
    config = model.config.get_text_config()
    return f"a {config.model_type} of {tower.depth(config)} layers and width {config.hidden_size}"


def _in_the_model(weights: Weights, model: PreTrainedModel) -> Weights:
    """Under the model's names, without the weights that it has no place for."""
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    text, wanted = paths[loading.tower_of(model)], model.state_dict()
    named = {name if name == HEAD else text + name: weight for name, weight in weights.items()}
    return {name: weight for name, weight in named.items() if name in wanted}


def _readers(weights: Weights, model: PreTrainedModel) -> Stored:
    wanted = model.state_dict()
    readers: Stored = {name: partial(x.read, wanted[name].dtype) for name, x in _in_the_model(weights, model).items()}
    return with_tied(model, readers)


def _faults(weights: Weights, model: PreTrainedModel, parts: Parts) -> Iterator[str]:
    wanted, named = model.state_dict(), _in_the_model(weights, model)
    for name, weight in sorted(named.items()):
        if weight.quantization:
            yield (
                f"{name} is quantized as {weight.quantization}, which we cannot read. "
                "Take the encoder in 16 bits, fp8, scaled fp8, or a GGUF such as Q8_0 or Q4_K_M"
            )
    for name, weight in sorted(named.items()):
        if weight.shape != wanted[name].shape:
            yield f"its {name} is {list(weight.shape)}, and the teacher's is {list(wanted[name].shape)}"

    at_hand = {*_readers(weights, model), *frozen.weights_in(model, [*parts.skipped, *parts.unused])}
    if lacking := [name for name, _ in model.named_parameters() if name not in at_hand and "pooler" not in name]:
        yield f"it lacks {len(lacking)} of the teacher's weights, such as {lacking[0]}"

    # Beside the layers, a file may have a vision tower or a decoder. In them, it may have nothing more.
    own = loading.tower_of(model).state_dict()
    layers = (*{name.partition(".0.")[0] + "." for name in own if ".0." in name}, *from_gguf.LAYERS)
    for name, weight in sorted(weights.items()):
        is_learned = name.endswith(".weight") or (name.endswith(".bias") and len(weight.shape) == 1)
        if is_learned and name.startswith(layers) and name not in own:
            yield f"it has {name}, and the teacher has no such weight"
