"""The JSON files of runs, token stores and caches."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.recipe.data import Data
from stillhouse.recipe.roles import unstated_values
from stillhouse.recipe.source import Source

READERS_VERSION = 2  # stored with all tokens; raise it whenever the same sources may give other tokens
NOTHING = "none"  # the fingerprint of an input that a cache was made without


def run_info(info: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's run.json."""
    data = unstated_values(Data) | {"validation": []} | info["recipe"]["data"]
    for key in ("sources", "validation"):
        data[key] = [unstated_values(Source) | source for source in data[key]]
    unstated = {
        "val_set": None,
        "val_windows": None,
        "val_metric": "loss",
        "val_cost": info["val_loss"],
        "export_step": info["step"],
        "higher_is_better": [],
        "written": [] if info.get("fitted_warm_up", True) else ["optim.warmup_steps"],
    }
    recipe = info["recipe"] | {"data": data}
    adapter = recipe.get("adapter")
    if isinstance(adapter, dict) and "attention_blocks" in adapter:  # else it is a user's task's
        recipe["adapter"] = {"neighbours": 0, "padding_map": False} | adapter
    return unstated | info | {"recipe": recipe}


def summary(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's summary.json. Without `exported_step`, it is of a run that exported its last step."""
    return {"exported_step": stored["step"] if stored["finished"] else None, "val_at_end": stored["val"]} | stored


def is_read_as_today(meta: dict[str, Any]) -> bool:
    """For the meta.json of stored tokens."""
    return meta.get("reading", 1) >= READERS_VERSION


def rows_of_split(file: Path) -> np.ndarray:
    """An older token store has no file for the newer splits."""
    if file.stem in ("test", "comfyui") and not file.exists():
        return np.empty(0, int)
    return np.asarray(np.load(file, mmap_mode="r"))


def cache_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """A cache's plan.json or meta.json."""
    unstated: dict[str, Any] = {"reading": meta["version"], "reused": []}
    if "files" in meta:
        unstated |= {"n_test": 0, "n_comfyui": 0}
    if "inputs" not in meta:
        unstated["inputs"] = _cache_inputs(meta["identity"], meta.get("names", {}))
    return meta | {key: value for key, value in unstated.items() if key not in meta}


def _cache_inputs(identity: dict[str, Any], names: dict[str, Any]) -> dict[str, Any]:
    """Such a cache has one fingerprint for all of its sources, so none of them can be verified alone."""
    contents = ("pipeline", "weights", "tokenizer", "sources", "validation", "answerer")
    inputs = {key: {"content": identity.get(key, NOTHING), "name": None} for key in contents}
    inputs["template"] = {"content": NOTHING, "name": None}
    teacher = str(names.get("teacher.name")).replace(f"/{identity.get('teacher.component')}", "")
    for key in ("pipeline", "weights"):
        inputs[key]["name"] = teacher
    for key in ("sources", "validation"):
        sources = names.get(f"data.{key}", [])
        inputs[f"{key}.count"] = {"content": None, "name": len(sources)}
        inputs |= {f"{key}.{number}": {"content": None, "name": source} for number, source in enumerate(sources)}
    return inputs


def shard_header(header: dict[str, Any]) -> dict[str, Any]:
    """A safetensors header. A shard of format 1 has one target, whose tensors have no prefix."""
    if "targets" in header.get("__metadata__", ()):
        return header
    names = {"y": "values", "scale": "scale", "group": "group", "mean": "mean", "std": "std"}
    targets = {"y": {"per": "token", "codec": "int8" if "scale" in header else "bf16"}}
    renamed = {f"y.{new}": header[old] for old, new in names.items() if old in header}
    return header | renamed | {"__metadata__": {"targets": json.dumps(targets)}}


def checkpoint_states(info: dict[str, Any], load: Callable[[int], Any]) -> dict[str, Any]:
    """The states by their names. `load` reads the file with that number, and format 1 has a file for each."""
    if info["version"] == 1:
        return {name: load(number) for number, name in enumerate(info["parts"])}
    return load(0)


def rounding_notes(info: dict[str, Any]) -> list[str]:
    return ["format version 1 rounds the gradient's norm otherwise"] if info["version"] == 1 else []
