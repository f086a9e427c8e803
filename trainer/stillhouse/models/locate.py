"""Finding a model's files, on this disk or on the hub, and fingerprinting them."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from stillhouse import storage
from stillhouse.errors import UserError, first_line
from stillhouse.recipe.schema import Pretrained

# tokenizer.json repeats what these hold.
SLOW_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "tokenizer.model")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *SLOW_VOCABULARIES,
    "chat_template.jinja",
)
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.py")
# Each form of weights, the preferred one first, and the index that it has when it is in several files.
WEIGHT_FILES = {
    "model*.safetensors": "model.safetensors.index.json",
    "pytorch_model*.bin": "pytorch_model.bin.index.json",
}


def _on_disk(name: str, revision: str | None) -> Path | None:
    """A local folder, or the hub cache's snapshot, which may lack files."""
    from huggingface_hub import try_to_load_from_cache

    if Path(name).exists():
        return Path(name)
    marks = ("config.json", "model_index.json", "tokenizer.json", "tokenizer_config.json")
    try:
        found = (try_to_load_from_cache(name, mark, revision=revision) for mark in marks)
        return next((Path(path).parent for path in found if isinstance(path, str)), None)
    except ValueError:  # no hub id
        return None


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The model's root, with every file that matches `patterns`. huggingface_hub knows which are missing."""
    from huggingface_hub import snapshot_download

    if Path(name).exists():
        return Path(name)
    if name.startswith((".", "/")) or name.count("/") > 1:
        raise UserError(f"{name}: no such folder (looked from {Path.cwd()})")
    # A snapshot is named by its commit. Keeping to it means that a model never changes under a run.
    snapshot = _on_disk(name, revision)
    try:
        return Path(
            snapshot_download(name, revision=snapshot.name if snapshot else revision, allow_patterns=list(patterns))
        )
    except Exception as error:  # the HTTP client underneath has errors of its own
        state = f"is only partly in {snapshot}, and the rest" if snapshot else "is not a folder here, and"
        raise UserError(
            f"{name} {state} could not be fetched from the hub: {first_line(error)}\n"
            "Check the name and the network. launch/recipes/pretrain.yaml needs no download."
        ) from None


@cache
def _complete(name: str, revision: str | None, patterns: tuple[str, ...]) -> None:
    """Finishes a download that was cut short. Mostly nothing is missing, so it shows no progress."""
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        _download(name, revision, patterns)


def _model_part(root: Path, spec: Pretrained) -> Path:
    if spec.subfolder:
        return root / spec.subfolder
    return root / "text_encoder" if not (root / "config.json").exists() and (root / "text_encoder").is_dir() else root


def weight_files(folder: Path) -> list[Path]:
    """The weights, or nothing unless all of them are there."""
    for pattern in WEIGHT_FILES:
        files = sorted(folder.glob(pattern))
        files = [file for file in files if file.name.count(".") == 1] or files  # not variants, such as model.fp16
        if files and ("-of-" not in files[0].name or len(files) == int(files[0].stem.rpartition("-of-")[2])):
            return files
    return []


def local_model(spec: Pretrained) -> Path | None:
    """The model's folder, if its config is on this disk."""
    root = _on_disk(spec.name, spec.revision) if spec.name else None
    return _model_part(root, spec) if root and (_model_part(root, spec) / "config.json").exists() else None


def fetch_model(spec: Pretrained, weights: bool = True) -> Path:
    """The model's folder. Only what is missing is downloaded."""
    assert spec.name
    root = _on_disk(spec.name, spec.revision)
    if not (root and local_model(spec)):
        if Path(spec.name, "adapter_config.json").exists():
            raise UserError(
                f"{spec.name} is only a LoRA; name the merged model, which is the folder above it in an export"
            )
        root = _download(spec.name, spec.revision, SMALL_FILES)
    folder = _model_part(root, spec)
    part = folder.relative_to(root)
    if not (folder / "config.json").exists():
        raise UserError(f"{spec.name} has no {part / 'config.json'}; name a transformers model, or set its subfolder")

    wanted = [str(part / "generation_config.json"), *(["*.py"] if spec.trust_remote_code else [])]
    _complete(spec.name, spec.revision, tuple(wanted))
    if not weights:
        return folder
    for pattern, index in WEIGHT_FILES.items():
        files = weight_files(folder)
        if not files or (len(files) > 1 and files[0].match(pattern) and not (folder / index).exists()):
            _download(spec.name, spec.revision, [str(part / pattern), str(part / index)])
    if not weight_files(folder):
        raise UserError(f"{folder} has no complete set of weights ({' or '.join(WEIGHT_FILES)})")
    return folder


def _tokenizer_files(place: Path) -> list[Path]:
    return [place] if place.is_file() else [place / name for name in TOKENIZER_FILES if (place / name).is_file()]


def _tokenizer_places(root: Path, spec: Pretrained) -> list[Path]:
    """Where a tokenizer may be, the likeliest first."""
    model = _model_part(root, spec)
    if spec.tokenizer or model == root:
        return [root, root / "tokenizer"]
    return [model, root / model.name.replace("text_encoder", "tokenizer"), root / "tokenizer", root]


def _tokenizer_patterns(root: Path, spec: Pretrained) -> list[str]:
    """The files that it must not lack. Fetching others would change the fingerprint of a tokenizer that works."""
    places = _tokenizer_places(root, spec)
    needless = SLOW_VOCABULARIES if any((place / "tokenizer.json").exists() for place in places) else ()
    names = [name for name in (*TOKENIZER_FILES, "additional_chat_templates/*.jinja") if name not in needless]
    return [str(place.relative_to(root) / name) for place in places for name in names]


def _tokenizer_origin(spec: Pretrained) -> tuple[str | None, str | None]:
    """Its name and revision."""
    return (spec.tokenizer, None) if spec.tokenizer else (spec.name, spec.revision)


def local_tokenizer(spec: Pretrained) -> Path | None:
    """The tokenizer's folder or bare tokenizer.json, if all of it is on this disk."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    name, revision = _tokenizer_origin(spec)
    if not name or not (root := _on_disk(name, revision)):
        return None
    if root != Path(name):
        try:
            patterns = _tokenizer_patterns(root, spec)
            snapshot_download(name, revision=root.name, allow_patterns=patterns, local_files_only=True)
        except LocalEntryNotFoundError:
            return None
    return next((place for place in _tokenizer_places(root, spec) if _tokenizer_files(place)), None)


def find_tokenizer(spec: Pretrained) -> Path | None:
    """Downloads what is missing of it. None if the model has no tokenizer."""
    name, revision = _tokenizer_origin(spec)
    if name:
        root = _on_disk(name, revision) or _download(name, revision, SMALL_FILES)
        _complete(name, revision, tuple(_tokenizer_patterns(root, spec)))
    return local_tokenizer(spec)


def fetch_tokenizer(spec: Pretrained) -> Path:
    if not (name := spec.tokenizer or spec.name):
        raise UserError("a tokenizer is needed: set model.name or model.tokenizer (or, to pretrain, model.bpe_size)")
    if not (place := find_tokenizer(spec)):
        raise UserError(f"{name} holds no tokenizer; name one with the `tokenizer` key beside `name`")
    return place


def weights_fingerprint(folder: Path) -> str | None:
    files = weight_files(folder)
    if not files:
        return None
    config = storage.read_json(folder / "config.json")
    settings = {name: value for name, value in config.items() if name not in ("_name_or_path", "transformers_version")}
    return storage.fingerprint([settings, [storage.digest(file) for file in files]])


def require_weights(folder: Path, fingerprint: str | None) -> None:
    """Call it after loading, since hours may have passed since the fingerprint was taken."""
    if weights_fingerprint(folder) != fingerprint:
        raise UserError(f"the model in {folder} changed while this job ran; put it back, and run the command again")


def tokenizer_fingerprint(place: Path) -> str:
    return storage.fingerprint([storage.digest(file) for file in _tokenizer_files(place)])
