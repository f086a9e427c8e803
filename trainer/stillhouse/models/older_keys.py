"""Repeating a saved model's settings where Ollama and transformers 4 look for them.

transformers 5 moved these. A reader that misses them says nothing, and takes a default that is wrong.
"""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from stillhouse.files import storage


def add_older_keys(folder: Path) -> None:
    """Edits the draft of a language model's folder."""
    config, template = folder / "config.json", folder / "chat_template.jinja"
    tokenizer, settings = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if config.is_file():
        _add(config, older_rope(storage.read_json(config).get("rope_parameters") or {}))
    if template.is_file():
        _add(settings, {"chat_template": template.read_text("utf-8")})
    if tokenizer.is_file():
        added = Tokenizer.from_file(str(tokenizer)).encode("").tokens
        if added == [storage.read_json(settings).get("bos_token")]:
            _add(settings, {"add_bos_token": True})


def older_rope(parameters: dict[str, Any]) -> dict[str, Any]:
    if "rope_theta" not in parameters:  # there is no RoPE, or each type of layer has its own
        return {}
    is_scaled = parameters.get("rope_type", "default") != "default"
    return {"rope_theta": parameters["rope_theta"]} | ({"rope_scaling": parameters} if is_scaled else {})


def _add(file: Path, keys: dict[str, Any]) -> None:
    file.write_bytes(storage.json_bytes(storage.read_json(file) | keys))
