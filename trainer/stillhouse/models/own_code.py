"""The Python code that a model's folder can ask for. Only the user can allow it to run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stillhouse.errors import UserError
from stillhouse.files import storage

CONFIGS = ("config.json", "tokenizer_config.json")
GENERATE = "custom_generate/generate.py"
FLAG = "--trust-remote-code"


def named_in(config: Path) -> list[str]:
    """The files of the classes in a config's `auto_map`."""
    with suppress(OSError, UserError):
        classes = storage.read_json(config, dict[str, Any]).get("auto_map")
        return sorted({f"{module}.py" for module in re.findall(r"'([^']+)\.\w+'", repr(classes))})
    return []


def asked_for(folder: Path) -> list[str]:
    names = [name for config in CONFIGS for name in named_in(folder / config)]
    return [*dict.fromkeys(names), *([GENERATE] if (folder / GENERATE).is_file() else [])]


def files(folder: Path, is_trusted: bool) -> list[Path]:
    """Those that loading the folder may run. A module can import any that lie beside it."""
    named = [folder / name for name in asked_for(folder)] if is_trusted else []
    return storage.in_order({file for place in {path.parent for path in named} for file in place.glob("*.py")})


def refusal(folder: Path | str, names: list[str]) -> UserError:
    return UserError(
        f"{folder} needs Python code of its own ({', '.join(names):.300}). If you trust that, add {FLAG} to `chat`, "
        "`eval` or `export`; in a recipe, set trust_remote_code: true beside the model's name; "
        "in Python, pass trust_remote_code=True"
    )


@contextmanager
def naming_it(folder: Path) -> Iterator[None]:
    """Puts our refusal in place of that of transformers."""
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise refusal(folder, asked_for(folder)) from None


def require_trust(folder: Path, is_trusted: bool) -> None:
    """For an export. A config may name code that transformers has taken over, but an export has only files that ran."""
    if not is_trusted and (names := [name for name in asked_for(folder) if (folder / name).is_file()]):
        raise refusal(folder, names)


def refuse_importing_adapter(folder: Path) -> None:
    """PEFT imports the module that such an adapter's config names."""
    config = folder / "adapter_config.json"
    if config.is_file() and storage.read_json(config, dict[str, Any]).get("megatron_config"):
        raise UserError(f"{config} has a megatron_config, which names code to import; we load only plain adapters")
