"""Which of a teacher's outputs a cache has. `header` is its meta.json, or the part of that which a run keeps."""

from typing import Any

from stillhouse.models.modeling_stillhouse import Outputs
from stillhouse.targets.pipeline.observer import Findings


def findings_of(header: dict[str, Any]) -> Findings | None:
    """What the teacher's pipeline was found to do, if it has one."""
    return Findings(**header["pipeline"]) if "pipeline" in header else None


def outputs_of(header: dict[str, Any]) -> Outputs:
    if "pipeline" in header:
        return Outputs(**header["pipeline"]["reading"])
    teacher, prompts = header["teacher"], header["prompts"]
    padding = {key: prompts[key] for key in ("pad_id", "pad_is_end") if key in prompts}
    return Outputs(teacher["layers"], teacher["depth"], prompts["padding"], prompts["max_len"], **padding)
