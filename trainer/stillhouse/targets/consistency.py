"""Whether a cache's meta.json agrees with itself, and with the files that it describes."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from stillhouse.corpus.examples import Example
from stillhouse.files import stored_json
from stillhouse.targets import schema
from stillhouse.targets.meta import META
from stillhouse.targets.shard import HEAD


def contradiction(
    folder: Path, meta: dict[str, Any], index: np.ndarray, counts: list[int], first: Example
) -> str | None:
    """The first key that cannot be right. `counts` has each split's number of examples, and `first` is one of them."""
    sizes, kind = index["size"], meta["identity"]["task"]
    is_sampled = meta["identity"].get("teacher.storage") == "sampled"
    examples, tokens = np.sum(meta["sources"], 0, dtype=object)
    holds = {
        "its numbers of examples": sum(counts) == len(index),
        "sources": (examples, tokens) == (counts[0], sizes[: counts[0]].sum()),
        "longest": meta["longest"] >= sizes[: counts[0]].max(),
        "files": "shard" not in (index.dtype.names or ()) or index["shard"].max() < len(meta["files"]),
        "teacher.storage": is_sampled == ("mean" not in meta),
        "width": is_sampled or meta["width"] == (0 if first.y is None else first.y.shape[1]),
        "prompts": kind == schema.FEATURES_KIND or "prompts" in meta,
        "head": ("head" in meta) == (kind == schema.LOGITS_KIND and not is_sampled),
    }
    if kind == schema.HIDDEN_KIND:
        require_encoder_targets(meta, folder / META)
        has_weights, pooled_width = first.weights is not None, 0 if first.pooled is None else len(first.pooled)
        holds["pipeline"] = has_weights == ("pipeline" in meta)
        holds["pipeline.pooled_width"] = pooled_width == meta.get("pipeline", {}).get("pooled_width", 0)
    if kind == schema.LOGITS_KIND:
        holds["task"] = first.weights is not None and "pipeline" not in meta
    if "head" in meta:
        with safe_open(folder / HEAD, "pt") as file:
            rows, width = file.get_slice("weight").get_shape()
        holds["vocabulary"] = meta.get("vocabulary", rows) <= rows and width == meta["width"]
    return next((f"{key} cannot be right" for key, is_right in holds.items() if not is_right), None)


def require_encoder_targets(targets: dict[str, Any], path: Path) -> None:
    """For the keys of meta.json that an encoder is built from, in the cache or in a checkpoint's copy."""
    pipeline, width = targets.get("pipeline"), targets.get("width")
    stored_json.require(targets, schema.PipelineTargets if "pipeline" in targets else schema.EncoderTargets, path)
    layers = pipeline["reading"]["layers"] if pipeline else targets["teacher"]["layers"]
    holds = {"layers": bool(layers) == bool(width)}
    widths = {"mean": width or (pipeline and pipeline["pooled_width"])}
    groups = {"mean": targets} | targets.get("groups", {})
    if pipeline:
        outputs = pipeline["reading"]
        widths["pooled"] = pipeline["pooled_width"]
        holds["pipeline.width"] = pipeline["width"] == width
        holds["pipeline.encoders"] = pipeline["component"] in pipeline["encoders"]
        holds["pipeline.reading"] = outputs["by_pipeline"] and bool(outputs["pooled"]) == bool(widths["pooled"])
        holds["groups"] = bool(outputs["pooled"]) == ("pooled" in groups) and bool(layers) == ("all" in groups)
    for name, group in groups.items():
        holds[name] = len(group["mean"]) == len(group["std"]) == widths.get(name, width)
    if wrong := [key for key, is_right in holds.items() if not is_right]:
        raise stored_json.altered(path, f"{wrong[0]} cannot be right")
