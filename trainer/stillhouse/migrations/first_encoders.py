"""An encoder of format 1, which has encoder.json in place of a transformers config."""

from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from stillhouse.files import storage
from stillhouse.models.modeling_stillhouse import AdapterShape, StillhouseConfig
from stillhouse.targets.schema import PromptSettings, TeacherFacts
from stillhouse.tasks.distill_hidden.encoder import Shape, encoder_config

SETTINGS = "encoder.json"


class FirstSettings(TypedDict):
    adapter: Shape
    teacher: TeacherFacts
    prompts: PromptSettings


def config_of(folder: Path, student: Any) -> StillhouseConfig:
    meta = storage.read_json(folder / SETTINGS, FirstSettings, 1)
    config = encoder_config(student, {"adapter": AdapterShape(**meta["adapter"])}, meta)
    config.strict = False  # it gives None for a layer that it did not learn, and takes any length
    return config
