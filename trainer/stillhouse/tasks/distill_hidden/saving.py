"""How much memory the stand-in saves."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from stillhouse import console
from stillhouse.models import loading
from stillhouse.models.modeling_stillhouse import Adapter, AdapterShape
from stillhouse.tasks.distill_hidden.encoder import teacher_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def report_saving(
    targets: dict[str, Any], student: PreTrainedConfig, shapes: dict[str, AdapterShape], trust_remote_code: bool
) -> None:
    """Says nothing of a teacher whose size the cache does not give."""
    with torch.device("meta"):
        if not (before := 2 * _teachers_parameters(targets)):
            return
        after = 2 * loading.new_tower(student, trust_remote_code).num_parameters()
        after += sum(x.nbytes for shape in shapes.values() for x in Adapter(shape).state_dict().values())
    saving = f"{1 - after / before:.0%}" if after < before else "nothing"
    sizes = f"the teacher takes {console.size(before)} and the stand-in {console.size(after)}"
    console.say(f"\nIn 16 bits, {sizes}: it saves {saving}")


def _teachers_parameters(targets: dict[str, Any]) -> int:
    if pipeline := targets.get("pipeline"):
        return pipeline["encoders"][pipeline["component"]]
    with suppress(Exception):  # transformers may have no model for this config, and says so in many ways
        config = teacher_config(targets["teacher"]["config"])
        return loading.new_tower(config).num_parameters() if config else 0
    return 0
