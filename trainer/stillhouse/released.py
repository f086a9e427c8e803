"""Recognising the files of release 0.1.0, which kept no notes of what it wrote."""

import json
import re
import struct
from pathlib import Path

import yaml

from stillhouse import storage

RECIPE_SECTIONS = "task out cache_dir seed model teacher data adapter distill train optim guard checkpoint log"
JSON_KEYS = {
    r"summary\.json": ["step", "steps", "finished", "val", "val_at_start", "health"],
    r"eval-step-\d+\.json": ["step", "val"],
}
CARD = re.compile(r"# .*\n\nTrained with Stillhouse\.\n\n(- .*\n)+\n```python\n[^`]*```\n")
TOKENIZER = (
    r"(tokenizer(_config)?\.json|(tokenizer|spiece)\.model|vocab\.(json|txt)|merges\.txt|added_tokens\.json"
    r"|chat_template\.jinja|additional_chat_templates/.*\.jinja)"
)
REMOTE_CODE = r"(configuration|modeling|tokenization)_\w+\.py"
MODEL = r"((generation_)?config\.json|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json)"
LORA = r"adapter/(README\.md|adapter_config\.json|adapter_model\.safetensors)"
ENCODER = r"encoder\.json|adapter\.safetensors"
EXPORTED = re.compile(rf"(student/|tokenizer/)?({MODEL}|{TOKENIZER}|{REMOTE_CODE})|{LORA}|{ENCODER}|old_to_new\.json")
LARGEST = 2**24  # of the files that are recognised by their content


def wrote(path: Path) -> bool:
    """Whether a file in a run's folder has just the form that the release gave to one of its name."""
    if path.name == "curves.png":
        return drew(path)
    if path.stat().st_size > LARGEST:
        return False
    text = path.read_bytes().decode(errors="replace")
    if path.parent.name == "wandb":
        return bool(re.fullmatch(r'"[^"]+"\n|\d+', text))  # the run's id, or the last step delivered
    try:
        if path.name == "recipe.yaml":
            tree = yaml.safe_load(text)
            return " ".join(tree) == RECIPE_SECTIONS and text == yaml.safe_dump(
                tree, sort_keys=False, allow_unicode=True
            )
        keys = next((keys for name, keys in JSON_KEYS.items() if re.fullmatch(name, path.name)), None)
        return list(json.loads(text)) == keys and text == storage.json_text(json.loads(text))
    except (ValueError, TypeError, RecursionError, yaml.YAMLError):
        return False


def drew(path: Path) -> bool:
    """Whether a file is a PNG of the size, and from the library, that the release's curves had."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(128)
    return head[16:24] == struct.pack(">II", 1300, 650) and b"Software\0Matplotlib" in head


def exported(folder: Path) -> list[str]:
    """The files that the release put into an export. Its model card counts only if nobody has added to it."""
    if not any((folder / name).is_file() for name in ("config.json", "encoder.json")):
        return []
    names = [str(path.relative_to(folder)) for path in sorted(folder.rglob("*")) if path.is_file()]
    card = folder / "README.md"
    untouched = card.is_file() and CARD.fullmatch(card.read_bytes().decode(errors="replace"))
    return [name for name in names if EXPORTED.fullmatch(name) or (name == card.name and untouched)]


def has_weights(export: Path) -> bool:
    if (export / "encoder.json").exists():
        return (export / "adapter.safetensors").exists() and has_weights(export / "student")
    shards = sorted(export.glob("model-*-of-*.safetensors"))
    return (export / "model.safetensors").exists() or any(
        shard.stem.endswith(f"-of-{len(shards):05d}") for shard in shards
    )
