"""What the user is told of an export: the lines that load it, and the memory that it saves."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from stillhouse import console
from stillhouse.console import in_python
from stillhouse.engine.precision import DTYPES
from stillhouse.models import loading
from stillhouse.models.modeling_stillhouse import Adapter, AdapterShape
from stillhouse.targets.pipeline.denoiser_type import stored_precision
from stillhouse.tasks.distill_hidden.encoder import teacher_config

PRECISION = "pipeline_precision"  # the key under which a run keeps what `pipeline_precision` found


def usage(folder: Path, targets: dict[str, Any]) -> str:
    if not (pipeline := targets.get("pipeline")):
        return (
            f"from stillhouse import load_encoder\nencoder = load_encoder({in_python(folder)})\n"
            'states = encoder.encode(["a red kite over the harbour"])'
            f"  # one [tokens, {targets['width']}] tensor per text"
        )
    dtype = DTYPES[targets.get(PRECISION) or _without_fp16(targets["teacher_mode"])]
    revision = f", revision={in_python(pipeline['revision'])}" if pipeline["revision"] else ""
    lines = [
        "import torch",
        "from diffusers import DiffusionPipeline",
        "from transformers import AutoModel",
        f"encoder = AutoModel.from_pretrained({in_python(folder)}, trust_remote_code=True, dtype={dtype})",
        f"pipe = DiffusionPipeline.from_pretrained({in_python(pipeline['name'])}{revision}, "
        f"{pipeline['component']}=encoder, dtype={dtype})",
    ]
    if pipeline["arguments"]:
        lines.append(f"arguments = {pipeline['arguments']!r}  # pass these to each call: pipe(prompt, **arguments)")
    return "\n".join(lines)


def pipeline_precision(targets: dict[str, Any], student_fits_fp16: Callable[[], bool]) -> str:
    """What to load the pipeline in: its denoiser's own type, unless that is fp16 and an encoder overflows it."""
    stored = stored_precision(targets["pipeline"]["name"], targets["pipeline"]["revision"])
    teacher_overflowed = any("overflowing" in event for event in targets["events"])
    if stored == "fp16" and not teacher_overflowed and student_fits_fp16():
        return stored
    return _without_fp16(stored or targets["teacher_mode"])


def _without_fp16(precision: str) -> str:
    return "bf16" if precision == "fp16" else precision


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
