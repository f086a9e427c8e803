"""The lines that load an export, which a run prints and its model card holds."""

import json
from pathlib import Path
from typing import Any

from stillhouse.engine.precision import DTYPES


def usage(folder: Path, targets: dict[str, Any]) -> str:
    if not (pipeline := targets.get("pipeline")):
        return (
            f"from stillhouse import load_encoder\nencoder = load_encoder({_quoted(folder)})\n"
            'states = encoder.encode(["a red kite over the harbour"])'
            f"  # one [tokens, {targets['width']}] tensor per text"
        )
    overflowed = any("overflowing" in event for event in targets.get("events", ()))
    dtype = DTYPES["bf16" if overflowed else targets["teacher_mode"]]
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


def _quoted(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False)
