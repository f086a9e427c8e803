"""Finding a model's files, on this disk or on the hub, and fingerprinting them."""

from pathlib import Path

from stillhouse import storage
from stillhouse.errors import UserError, first_line
from stillhouse.recipe import Pretrained

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "tokenizer.model",
    "chat_template.jinja",
)
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.py")
WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


def _root(name: str, revision: str | None, patterns: list[str] | None) -> Path | None:
    """A local folder, or the hub cache's copy, into which `patterns` are first downloaded."""
    from huggingface_hub import constants, snapshot_download, try_to_load_from_cache

    if Path(name).exists():
        return Path(name)
    looks_local = name.startswith((".", "/")) or name.count("/") > 1
    if not patterns:
        marks = () if looks_local else ("config.json", "model_index.json", "tokenizer.json", "tokenizer_config.json")
        try:
            found = (try_to_load_from_cache(name, mark, revision=revision) for mark in marks)
            return next((Path(path).parent for path in found if isinstance(path, str)), None)
        except ValueError:
            return None
    if looks_local:
        raise UserError(f"{name}: no such folder (looked from {Path.cwd()})")
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the HTTP client underneath has errors of its own
        if constants.HF_HUB_OFFLINE and (cached := _root(name, revision, None)):
            return cached
        raise UserError(
            f"{name} is not a folder here, and could not be fetched from the hub: {first_line(error)}\n"
            "Check the name and the network. launch/recipes/pretrain.yaml needs no download."
        ) from None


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
    root = _root(spec.name, spec.revision, None) if spec.name else None
    return _model_part(root, spec) if root and (_model_part(root, spec) / "config.json").exists() else None


def fetch_model(spec: Pretrained, weights: bool = True) -> Path:
    """The model's folder. Only what is missing is downloaded, so a model never changes under a run."""
    assert spec.name
    folder = local_model(spec)
    if not folder and Path(spec.name, "adapter_config.json").exists():
        raise UserError(f"{spec.name} is only a LoRA; name the merged model, which is the folder above it in an export")
    if not folder:
        root = _root(spec.name, spec.revision, list(SMALL_FILES))
        assert root
        if not ((folder := _model_part(root, spec)) / "config.json").exists():
            raise UserError(
                f"{spec.name} has no {(folder / 'config.json').relative_to(root)}; "
                "name a transformers model, or set its subfolder"
            )
    for pattern in WEIGHT_FILES:
        if weights and not weight_files(folder):
            prefix = f"{spec.subfolder or folder.name}/" if spec.subfolder or folder.name == "text_encoder" else ""
            root = _root(spec.name, spec.revision, [*SMALL_FILES, prefix + pattern])
            assert root
            folder = _model_part(root, spec)
    if weights and not weight_files(folder):
        raise UserError(f"{folder} has no complete set of weights ({' or '.join(WEIGHT_FILES)})")
    return folder


def _tokenizer_files(place: Path) -> list[Path]:
    return [place] if place.is_file() else [place / name for name in TOKENIZER_FILES if (place / name).is_file()]


def local_tokenizer(spec: Pretrained) -> Path | None:
    """The tokenizer's folder or bare tokenizer.json, if it is on this disk."""
    name = spec.tokenizer or spec.name
    root = _root(name, None if spec.tokenizer else spec.revision, None) if name else None
    if not root:
        return None
    places = [root / "tokenizer", root]
    if not spec.tokenizer and (model := _model_part(root, spec)) != root:
        places = [model, root / model.name.replace("text_encoder", "tokenizer"), *places]
    else:
        places.reverse()
    return next((place for place in places if _tokenizer_files(place)), None)


def fetch_tokenizer(spec: Pretrained) -> Path:
    name = spec.tokenizer or spec.name
    if not name:
        raise UserError("a tokenizer is needed: set model.name or model.tokenizer (or, to pretrain, model.bpe_size)")
    if not local_tokenizer(spec):
        _root(name, None if spec.tokenizer else spec.revision, list(SMALL_FILES))
    if not (place := local_tokenizer(spec)):
        raise UserError(f"{name} holds no tokenizer; name one with the `tokenizer` key beside `name`")
    return place


def weights_fingerprint(folder: Path) -> str | None:
    files = weight_files(folder)
    if not files:
        return None
    config = storage.read_json(folder / "config.json")
    settings = {name: value for name, value in config.items() if name not in ("_name_or_path", "transformers_version")}
    return storage.fingerprint([settings, [storage.digest(file) for file in files]])


def tokenizer_fingerprint(place: Path) -> str:
    return storage.fingerprint([storage.digest(file) for file in _tokenizer_files(place)])
