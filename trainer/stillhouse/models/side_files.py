"""Bringing an export's small files in line with its base model's, as far as those still hold."""

from __future__ import annotations

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models import hub, locate
from stillhouse.models.tokenizer import load_tokenizer
from stillhouse.recipe.model import Model

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

VOCABULARIES = (*hub.SLOW_VOCABULARIES, "added_tokens.json")  # llama.cpp reads these, and not tokenizer.json
PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
DRAFT_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")


def copy_vocabularies(spec: Model, tokenizer: PreTrainedTokenizerFast, folder: Path) -> None:
    """They hold if the export has the same tokens under the same ids."""
    if spec.vocab_map or not (place := locate.local_tokenizer(spec)):
        return
    with suppress(UserError):  # an export must not depend on that tokenizer, as the checkpoint has its own
        if load_tokenizer(place, trust_remote_code=spec.trust_remote_code).get_vocab() == tokenizer.get_vocab():
            _copy(VOCABULARIES, place, folder)


def copy_processors(spec: Model, folder: Path) -> None:
    """They hold unless only the text part of a multimodal model was exported."""
    if not (spec.name and (base := locate.local_model(spec))):
        return
    theirs, ours = (storage.read_json(place / "config.json") for place in (base, folder))
    if theirs.get("model_type") != ours.get("model_type"):
        return
    if "text_config" in ours:
        with suppress(UserError):  # without a network, those on this disk will do
            hub.complete(spec.name, spec.revision, tuple(Path(spec.subfolder or "", n).as_posix() for n in PROCESSORS))
    _copy(PROCESSORS, base, folder)


def _copy(names: tuple[str, ...], source: Path, folder: Path) -> None:
    for name in names:
        if (source / name).is_file() and not (folder / name).exists():
            shutil.copyfile(source / name, folder / name)


def forget_draft_layers(folder: Path) -> None:
    """transformers loads no layers for multi-token prediction, and llama.cpp stops at a config that promises some."""
    config = storage.read_json(folder / "config.json")
    for section in (config, config.get("text_config") or {}):
        section.pop("mtp_num_hidden_layers", None)
        section.update({name: 0 for name in DRAFT_LAYER_COUNTS if section.get(name)})  # their default is not 0
    (folder / "config.json").write_bytes(storage.json_bytes(config))
