"""Finding a model's files, on this disk or on the hub."""

from pathlib import Path

from stillhouse.errors import UserError
from stillhouse.models import hub, weight_sets
from stillhouse.models.hub import NAMED_TEMPLATES, SLOW_VOCABULARIES, SMALL_FILES, TOKENIZER_FILES
from stillhouse.models.weight_sets import weight_files
from stillhouse.recipe.model import Pretrained

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")


def _model_part(root: Path, spec: Pretrained) -> Path:
    """The folder with the model itself: the named subfolder, a diffusers pipeline's text encoder, or the root."""
    if spec.subfolder:
        return root / spec.subfolder
    if not (root / "config.json").exists() and (root / "text_encoder").is_dir():
        return root / "text_encoder"
    return root


def local_model(spec: Pretrained) -> Path | None:
    """The model's folder, if its config is on this disk."""
    root = hub.on_disk(spec.name, spec.revision) if spec.name else None
    if not root:
        return None
    folder = _model_part(root, spec)
    return folder if (folder / "config.json").exists() else None


def fetch_model(spec: Pretrained, weights: bool = True) -> Path:
    """The model's folder. Only what is missing is downloaded."""
    assert spec.name
    root = hub.on_disk(spec.name, spec.revision)
    if not (root and local_model(spec)):
        if Path(spec.name, ADAPTER_CONFIG).exists():
            raise UserError(
                f"{spec.name} is only a LoRA; name the merged model, which is the folder above it in an export"
            )
        root = hub.download_quietly(spec.name, spec.revision, SMALL_FILES)
    folder = _model_part(root, spec)
    part = folder.relative_to(root)
    if not (folder / "config.json").exists():
        raise UserError(f"{spec.name} has no {part / 'config.json'}; name a transformers model, or set its subfolder")

    wanted = [(part / name).as_posix() for name in ("generation_config.json", ADAPTER_CONFIG)]
    if spec.trust_remote_code:
        wanted.append("*.py")
    hub.complete(spec.name, spec.revision, tuple(wanted))
    if spec.weights_file and weights and not spec.weights_file.is_file():
        raise UserError(f"teacher.weights: there is no file {spec.weights_file} (looked from {Path.cwd()})")
    if spec.weights_file or not weights:
        return folder
    _fetch_weights(spec, folder, part)
    if (folder / ADAPTER_CONFIG).is_file():
        hub.complete(spec.name, spec.revision, tuple((part / name).as_posix() for name in ADAPTER_FILES))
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
        hub.download(
            spec.name, spec.revision, [(part / name).as_posix() for name in (candidate.single, candidate.index)]
        )
        if entry := candidate.entry(folder):
            hub.download(
                spec.name, spec.revision, [(part / file.name).as_posix() for file in weight_sets.listed_by(entry)]
            )
        if weight_files(folder):
            return


def tokenizer_files(place: Path) -> list[Path]:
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
    root = hub.on_disk(name, revision)
    if not root:
        return None
    if root != Path(name):
        try:
            patterns = _tokenizer_patterns(root, spec)
            snapshot_download(name, revision=root.name, allow_patterns=patterns, local_files_only=True)
        except LocalEntryNotFoundError:
            return None
    return next((place for place in _tokenizer_places(root, spec) if tokenizer_files(place)), None)


def find_tokenizer(spec: Pretrained) -> Path | None:
    """The tokenizer's path, after downloading its missing files. None if the model has no tokenizer."""
    name, revision = _tokenizer_origin(spec)
    if name:
        root = hub.on_disk(name, revision) or hub.download_quietly(name, revision, SMALL_FILES)
        hub.complete(name, revision, tuple(_tokenizer_patterns(root, spec)))
    return local_tokenizer(spec)


def fetch_tokenizer(spec: Pretrained) -> Path:
    name = spec.tokenizer or spec.name
    if not name:
        raise UserError("a tokenizer is needed: set model.name or model.tokenizer (or, to pretrain, model.bpe_size)")
    place = find_tokenizer(spec)
    if not place:
        raise UserError(f"{name} holds no tokenizer; name one with the `tokenizer` key beside `name`")
    return place


def commit_of(spec: Pretrained) -> str | None:
    """That of a model from the hub, whose snapshot is named after it."""
    snapshot = hub.on_disk(spec.name, spec.revision) if spec.name else None
    return snapshot.name if snapshot else None
