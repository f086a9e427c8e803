"""The lines that load an export, which a run prints and its model card holds."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stillhouse.engine.precision import DTYPES
from stillhouse.targets.pipeline.denoiser_type import stored_precision

PRECISION = "pipeline_precision"  # the key under which a run keeps what `pipeline_precision` found


def usage(folder: Path, targets: dict[str, Any]) -> str:
    if not (pipeline := targets.get("pipeline")):
        return (
            f"from stillhouse import load_encoder\nencoder = load_encoder({_quoted(folder)})\n"
            'states = encoder.encode(["a red kite over the harbour"])'
            f"  # one [tokens, {targets['width']}] tensor per text"
        )
    dtype = DTYPES[targets.get(PRECISION) or _without_fp16(targets["teacher_mode"])]
    revision = f", revision={_quoted(pipeline['revision'])}" if pipeline["revision"] else ""
    lines = [
        "import torch",
        "from diffusers import DiffusionPipeline",
        "from transformers import AutoModel",
        f"encoder = AutoModel.from_pretrained({_quoted(folder)}, trust_remote_code=True, dtype={dtype})",
        f"pipe = DiffusionPipeline.from_pretrained({_quoted(pipeline['name'])}{revision}, "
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


def _quoted(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False)
