"""A model's weights in their files. Each is read when it is asked for, under the name that the model has for it."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open
from torch import Tensor

from stillhouse.models.refusing import refusing

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter

Read = Callable[[], Tensor]  # gives one weight, on the host and in the type that it is stored in
Stored = dict[str, Read]


def in_files(files: Iterable[Path]) -> Stored:
    return {name: read for file in files for name, read in _in_file(file).items()}


def _in_file(file: Path) -> Stored:
    from transformers.modeling_utils import load_state_dict

    with refusing(f"{file}: cannot load the model"):
        if file.suffix != ".safetensors":
            return {name: weight.clone for name, weight in load_state_dict(str(file)).items()}
        opened = safe_open(file, "pt", backend="pread")  # Windows counts a mapped file against its memory
    return {name: partial(opened.get_tensor, name) for name in opened.offset_keys()}


def as_named_in(model: PreTrainedModel, stored: Stored) -> Stored:
    """Renames and joins the weights by transformers' own rules, as `from_pretrained` would. Others are left out."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    rules, wanted, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    named: Stored = {}
    pieces: dict[str, list[tuple[str, str, Read]]] = defaultdict(list)
    for key in sorted(stored, key=dot_natural_key):  # experts are stacked in this order
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if pattern:
            pieces[name].append((key, pattern, stored[key]))
        else:
            named[name] = stored[key]
    for first, own in pieces.items():
        converter = converter_of[own[0][1]]
        for target in converter.target_patterns:
            name = first.replace(converter.target_patterns[0], target)
            named[name] = partial(_converted, model, converter, first, own, name)
    return with_tied(model, {name: read for name, read in named.items() if name in wanted})


def _converted(
    model: PreTrainedModel, converter: WeightConverter, first: str, pieces: list[tuple[str, str, Read]], name: str
) -> Tensor:
    converter = copy.deepcopy(converter)  # it collects the pieces
    for key, pattern, read in pieces:
        converter.add_tensor(first, key, pattern, read)
    weight = converter.convert(first, model=model, config=model.config)[name]
    return weight[0] if isinstance(weight, list) else weight


def with_tied(model: PreTrainedModel, stored: Stored) -> Stored:
    """Files hold a tied weight once, under any of its names."""
    tied = model.all_tied_weights_keys
    sources = {source: stored[name] for name, source in tied.items() if name in stored} | stored
    return {name: sources[source] for name, source in tied.items() if source in sources} | sources
