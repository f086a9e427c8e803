"""Finding a model's files, on this disk or on the hub, and fingerprinting them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

from typing_extensions import TypedDict

from stillhouse.errors import UserError, first_line
from stillhouse.files import storage
from stillhouse.models import own_code, unlisted, weight_sets
from stillhouse.models.weight_sets import weight_files
from stillhouse.recipe.schema import Pretrained

# The vocabulary files of slow tokenizers. tokenizer.json holds the same information.
SLOW_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "tokenizer.model")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *SLOW_VOCABULARIES,
    "chat_template.jinja",
)
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.py")
USUAL_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")


class Stops(TypedDict, total=False):
    eos_token_id: int | list[int] | None


def on_disk(name: str, revision: str | None) -> Path | None:
    """A local folder, or the hub cache's snapshot, which may lack files."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).exists():
        return Path(name)
    try:
        for marker in ("config.json", "model_index.json", "tokenizer.json", "tokenizer_config.json"):
            path = try_to_load_from_cache(name, marker, revision=revision)
            if isinstance(path, str):
                return Path(path).parent
    except ValueError:  # the name is not a valid hub id
        return None
    return None


def is_a_path(name: str) -> bool:
    """Whether it cannot be a hub id."""
    return name.startswith(".") or bool(PureWindowsPath(name).anchor) or name.count("/") > 1


def download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Downloads the missing files that match `patterns`, and returns the model's root folder."""
    from huggingface_hub import snapshot_download

    if Path(name).exists():
        return Path(name)
    if is_a_path(name):
        raise UserError(f"{name}: no such folder (looked from {Path.cwd()})")
    # A snapshot's folder is named after its commit. Pinning that commit keeps the model from changing during a run.
    snapshot = on_disk(name, revision)
    pinned = snapshot.name if snapshot else revision
    try:
        was_listed = snapshot and (snapshot.parents[1] / "trees" / f"{pinned}.json").exists()
        if not was_listed and unlisted.cannot_list(name, pinned):
            unlisted.download_by_name(name, pinned, patterns, USUAL_FILES)
            if found := on_disk(name, revision):
                return found
        return Path(snapshot_download(name, revision=pinned, allow_patterns=list(patterns)))
    except Exception as error:  # the HTTP client underneath raises its own exception types
        if _is_gated(error):
            raise UserError(
                f"{name} is gated. Accept its licence at https://huggingface.co/{name}, "
                "then run `hf auth login`, and this command again"
            ) from None
        state = f"is only partly in {snapshot}, and the rest" if snapshot else "is not a folder here, and"
        raise UserError(
            f"{name} {state} could not be fetched from the hub: {first_line(error)}\n"
            "Check the name and the network, or give the new path of a folder that has moved.\n"
            "launch/recipes/pretrain.yaml needs no download."
        ) from None


def _is_gated(error: BaseException | None) -> bool:
    from huggingface_hub.errors import GatedRepoError

    return error is not None and (isinstance(error, GatedRepoError) or _is_gated(error.__cause__))


def download_quietly(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """For small files, which need no progress bar."""
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        return download(name, revision, patterns)


@cache
def complete(name: str, revision: str | None, patterns: tuple[str, ...]) -> None:
    """Finishes an interrupted download, once for each process."""
    download_quietly(name, revision, patterns)


def _model_part(root: Path, spec: Pretrained) -> Path:
    """The folder with the model itself: the named subfolder, a diffusers pipeline's text encoder, or the root."""
    if spec.subfolder:
        return root / spec.subfolder
    if not (root / "config.json").exists() and (root / "text_encoder").is_dir():
        return root / "text_encoder"
    return root


def local_model(spec: Pretrained) -> Path | None:
    """The model's folder, if its config is on this disk."""
    root = on_disk(spec.name, spec.revision) if spec.name else None
    if not root:
        return None
    folder = _model_part(root, spec)
    return folder if (folder / "config.json").exists() else None


def fetch_model(spec: Pretrained, weights: bool = True) -> Path:
    """The model's folder. Only what is missing is downloaded."""
    assert spec.name
    root = on_disk(spec.name, spec.revision)
    if not (root and local_model(spec)):
        if Path(spec.name, ADAPTER_CONFIG).exists():
            raise UserError(
                f"{spec.name} is only a LoRA; name the merged model, which is the folder above it in an export"
            )
        root = download_quietly(spec.name, spec.revision, SMALL_FILES)
    folder = _model_part(root, spec)
    part = folder.relative_to(root)
    if not (folder / "config.json").exists():
        raise UserError(f"{spec.name} has no {part / 'config.json'}; name a transformers model, or set its subfolder")

    wanted = [(part / name).as_posix() for name in ("generation_config.json", ADAPTER_CONFIG)]
    if spec.trust_remote_code:
        wanted.append("*.py")
    complete(spec.name, spec.revision, tuple(wanted))
    if spec.weights_file and weights and not spec.weights_file.is_file():
        raise UserError(f"teacher.weights: there is no file {spec.weights_file} (looked from {Path.cwd()})")
    if spec.weights_file or not weights:
        return folder
    _fetch_weights(spec, folder, part)
    if (folder / ADAPTER_CONFIG).is_file():
        complete(spec.name, spec.revision, tuple((part / name).as_posix() for name in ADAPTER_FILES))
    if not weight_files(folder):
        raise UserError(f"{folder} has no complete set of weights (model*.safetensors or pytorch_model*.bin)")
    return folder


def _fetch_weights(spec: Pretrained, folder: Path, part: Path) -> None:
    """One set: that which is here already, or else the first that the repository has."""
    assert spec.name
    found = weight_sets.whole_set(folder)
    if found and found.entry(folder):
        return
    for candidate in [found] if found else weight_sets.SETS:
        download(spec.name, spec.revision, [(part / name).as_posix() for name in (candidate.single, candidate.index)])
        if entry := candidate.entry(folder):
            download(spec.name, spec.revision, [(part / file.name).as_posix() for file in weight_sets.listed_by(entry)])
        if weight_files(folder):
            return


def _tokenizer_files(place: Path) -> list[Path]:
    return [place] if place.is_file() else [place / name for name in TOKENIZER_FILES if (place / name).is_file()]


def _tokenizer_places(root: Path, spec: Pretrained) -> list[Path]:
    """Where a tokenizer may be, the likeliest first."""
    model = _model_part(root, spec)
    if spec.tokenizer or model == root:
        return [root, root / "tokenizer"]
    own = root / model.name.replace("text_encoder", "tokenizer")
    return [model, own, root / "tokenizer", root / "processor", root]


def _tokenizer_patterns(root: Path, spec: Pretrained) -> list[str]:
    """The files that the tokenizer needs. Fetching others would change the fingerprint of a tokenizer that works."""
    places = _tokenizer_places(root, spec)
    has_fast_tokenizer = any((place / "tokenizer.json").exists() for place in places)
    needless = SLOW_VOCABULARIES if has_fast_tokenizer else ()
    names = [name for name in (*TOKENIZER_FILES, NAMED_TEMPLATES) if name not in needless]
    return [(place.relative_to(root) / name).as_posix() for place in places for name in names]


def _tokenizer_origin(spec: Pretrained) -> tuple[str | None, str | None]:
    """The name and revision under which the tokenizer is found."""
    return (spec.tokenizer, None) if spec.tokenizer else (spec.name, spec.revision)


def local_tokenizer(spec: Pretrained) -> Path | None:
    """The tokenizer's folder or bare tokenizer.json, if all of it is on this disk."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    name, revision = _tokenizer_origin(spec)
    if not name:
        return None
    root = on_disk(name, revision)
    if not root:
        return None
    if root != Path(name):
        try:
            patterns = _tokenizer_patterns(root, spec)
            snapshot_download(name, revision=root.name, allow_patterns=patterns, local_files_only=True)
        except LocalEntryNotFoundError:
            return None
    return next((place for place in _tokenizer_places(root, spec) if _tokenizer_files(place)), None)


def find_tokenizer(spec: Pretrained) -> Path | None:
    """The tokenizer's path, after downloading its missing files. None if the model has no tokenizer."""
    name, revision = _tokenizer_origin(spec)
    if name:
        root = on_disk(name, revision) or download_quietly(name, revision, SMALL_FILES)
        complete(name, revision, tuple(_tokenizer_patterns(root, spec)))
    return local_tokenizer(spec)


def fetch_tokenizer(spec: Pretrained) -> Path:
    name = spec.tokenizer or spec.name
    if not name:
        raise UserError("a tokenizer is needed: set model.name or model.tokenizer (or, to pretrain, model.bpe_size)")
    place = find_tokenizer(spec)
    if not place:
        raise UserError(f"{name} holds no tokenizer; name one with the `tokenizer` key beside `name`")
    return place


def _settings(folder: Path) -> dict[str, Any]:
    config = storage.read_json(folder / "config.json", dict[str, Any])
    return {name: value for name, value in config.items() if name not in ("_name_or_path", "transformers_version")}


def config_fingerprint(folder: Path) -> str:
    return storage.fingerprint(_settings(folder))


def weights_fingerprint(folder: Path, one_file: Path | None = None) -> str | None:
    """None if they are not on this disk."""
    digests = [storage.digest(file) for file in ([one_file] if one_file else weight_files(folder)) if file.is_file()]
    return storage.fingerprint([_settings(folder), digests]) if digests else None


def additions_fingerprint(folder: Path, spec: Pretrained) -> str | None:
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


def generation_fingerprint(folder: Path, spec: Pretrained) -> str:
    """Of what decides a model's answers, beside its weights and its tokenizer."""
    return storage.fingerprint([additions_fingerprint(folder, spec), stop_ids(folder)])


def commit_of(spec: Pretrained) -> str | None:
    """That of a model from the hub, whose snapshot is named after it."""
    snapshot = on_disk(spec.name, spec.revision) if spec.name else None
    return snapshot.name if snapshot else None


def stop_ids(folder: Path) -> list[int]:
    """Where the model's generation settings stop. Without them its config says so, which is in its fingerprint."""
    with suppress(OSError, UserError):  # transformers passes over a malformed file too
        ids = storage.read_json(folder / "generation_config.json", Stops).get("eos_token_id")
        return [ids] if isinstance(ids, int) else sorted(ids or ())
    return []


def require_weights(folder: Path, fingerprint: str | None, one_file: Path | None = None) -> None:
    """Raises if the weights have changed. Call it after loading, since the fingerprint may be hours old."""
    if weights_fingerprint(folder, one_file) != fingerprint:
        place = one_file or folder
        raise UserError(f"the model in {place} changed while this job ran; put it back, and run the command again")


def tokenizer_fingerprint(place: Path, with_named_templates: bool = False) -> str:
    digests: list[object] = [storage.digest(file) for file in _tokenizer_files(place)]
    if with_named_templates:
        digests += [[file.name, storage.digest(file)] for file in storage.in_order(place.glob(NAMED_TEMPLATES))]
    return storage.fingerprint(digests)


def tokenizer_code_fingerprint(place: Path, spec: Pretrained) -> str | None:
    is_its_own = spec.trust_remote_code and own_code.named_in(place / "tokenizer_config.json")
    return _of_files(own_code.files(place, True)) if is_its_own else None
