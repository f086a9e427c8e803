"""The lines that load an export, which a run prints and its model card holds."""

import json
from pathlib import Path
from typing import Any

from stillhouse.engine.precision import DTYPES

STUDENT_FITS_FP16 = "student_fits_fp16"  # the key under which a run keeps whether it saw that


def usage(folder: Path, targets: dict[str, Any]) -> str:
    if not (pipeline := targets.get("pipeline")):
        return (
            f"from stillhouse import load_encoder\nencoder = load_encoder({_quoted(folder)})\n"
            'states = encoder.encode(["a red kite over the harbour"])'
            f"  # one [tokens, {targets['width']}] tensor per text"
        )
    dtype = DTYPES[_precision(targets)]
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


def overflowed(meta: dict[str, Any]) -> bool:
    """Whether the model that wrote a cache overflowed fp16."""
    return any("overflowing" in event for event in meta.get("events", ()))


def _precision(targets: dict[str, Any]) -> str:
    """The teacher's, but fp16 only if both models ran in it without overflowing."""
    is_safe = not overflowed(targets) and targets.get(STUDENT_FITS_FP16, True)
    return "bf16" if targets["teacher_mode"] == "fp16" and not is_safe else targets["teacher_mode"]


def _quoted(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False)
