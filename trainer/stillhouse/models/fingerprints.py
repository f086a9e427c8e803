"""Fingerprints of a model's files."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models import own_code
from stillhouse.models.hub import NAMED_TEMPLATES
from stillhouse.models.locate import ADAPTER_CONFIG, ADAPTER_FILES, tokenizer_files
from stillhouse.models.weight_sets import weight_files
from stillhouse.recipe.model import Pretrained


class Stops(TypedDict, total=False):
    eos_token_id: int | list[int] | None


def _settings(folder: Path) -> dict[str, Any]:
    config = storage.read_json(folder / "config.json", dict[str, Any])
    return {name: value for name, value in config.items() if name not in ("_name_or_path", "transformers_version")}


def of_config(folder: Path) -> str:
    return storage.fingerprint(_settings(folder))


def of_weights(folder: Path, one_file: Path | None = None) -> str | None:
    """None if they are not on this disk."""
    digests = [storage.digest(file) for file in ([one_file] if one_file else weight_files(folder)) if file.is_file()]
    return storage.fingerprint([_settings(folder), digests]) if digests else None


def of_additions(folder: Path, spec: Pretrained) -> str | None:
    """Of what else transformers loads from a model's folder: an adapter, files that the config names, and its code."""
    config = _settings(folder)
    named = [config.get("transformers_weights"), *config.get("configuration_files", ())]
    files = [folder / str(name) for name in named if name]
    if (folder / ADAPTER_CONFIG).is_file():
        files += [folder / name for name in ADAPTER_FILES]
    return _of_files(files + own_code.files(folder, spec.trust_remote_code))


def _of_files(files: list[Path]) -> str | None:
    digests = [[file.name, storage.digest(file)] for file in files if file.is_file()]
    return storage.fingerprint(digests) if digests else None


def of_generation(folder: Path, spec: Pretrained) -> str:
    """Of what decides a model's answers, beside its weights and its tokenizer."""
    return storage.fingerprint([of_additions(folder, spec), stop_ids(folder)])


def stop_ids(folder: Path) -> list[int]:
    """Where the model's generation settings stop. Without them its config says so, which is in its fingerprint."""
    with suppress(OSError, UserError):  # transformers passes over a malformed file too
        ids = storage.read_json(folder / "generation_config.json", Stops).get("eos_token_id")
        return [ids] if isinstance(ids, int) else sorted(ids or ())
    return []


def require_weights(folder: Path, fingerprint: str | None, one_file: Path | None = None) -> None:
    """Raises if the weights have changed. Call it after loading, since the fingerprint may be hours old."""
    if of_weights(folder, one_file) != fingerprint:
        place = one_file or folder
        raise UserError(f"the model in {place} changed while this job ran; put it back, and run the command again")


def of_tokenizer(place: Path, with_named_templates: bool = False) -> str:
    digests: list[object] = [storage.digest(file) for file in tokenizer_files(place)]
    if with_named_templates:
        digests += [[file.name, storage.digest(file)] for file in storage.in_order(place.glob(NAMED_TEMPLATES))]
    return storage.fingerprint(digests)


def of_tokenizer_code(place: Path, spec: Pretrained) -> str | None:
    is_its_own = spec.trust_remote_code and own_code.named_in(place / "tokenizer_config.json")
    return _of_files(own_code.files(place, True)) if is_its_own else None
