"""Downloading from the Hugging Face hub, into its own cache."""

import re
from collections.abc import Sequence
from functools import cache
from http import HTTPStatus
from pathlib import Path, PurePosixPath, PureWindowsPath

from stillhouse.errors import UserError, first_line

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
NO_LISTING = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)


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
        if not was_listed and _cannot_list(name, pinned):
            _download_by_name(name, pinned, patterns)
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


def _cannot_list(name: str, revision: str | None) -> bool:
    """Whether this is a mirror that serves files only by name. `snapshot_download` takes that for being offline."""
    from huggingface_hub import HfApi

    try:
        # These are the two requests of `snapshot_download`. A mirror may answer others differently.
        is_commit = revision and re.fullmatch("[0-9a-f]{40}", revision)
        commit = revision if is_commit else HfApi().repo_info(name, revision=revision or "main").sha
        next(iter(HfApi().list_repo_tree(name, revision=commit, recursive=True)), None)
    except Exception as error:  # the HTTP client underneath raises its own exception types
        return _status(error) in NO_LISTING
    return False


def _download_by_name(name: str, revision: str | None, patterns: Sequence[str]) -> None:
    """A pattern stands for those of the usual files that it matches."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import filter_repo_objects

    files = [pattern for pattern in patterns if "*" not in pattern]
    globs = [pattern for pattern in patterns if "*" in pattern and "*" not in str(PurePosixPath(pattern).parent)]
    usual = (str(PurePosixPath(glob).with_name(file)) for glob in globs for file in USUAL_FILES)
    for file in dict.fromkeys([*files, *filter_repo_objects(usual, allow_patterns=globs)]):
        try:
            hf_hub_download(name, file, revision=revision)
        except Exception as error:
            if _status(error) != HTTPStatus.NOT_FOUND:
                raise


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, if a server answered."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    return _status(error.__cause__) if response is None else response.status_code
