"""Downloading from a hub mirror that serves files by name and cannot list them, as transformers can."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import PurePosixPath

NO_LISTING = (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)


def cannot_list(name: str, revision: str | None) -> bool:
    """Whether the hub answers, but not with a list of files."""
    from huggingface_hub import HfApi

    try:
        # These are the two requests of `snapshot_download`. A mirror may answer others differently.
        is_commit = revision and re.fullmatch("[0-9a-f]{40}", revision)
        commit = revision if is_commit else HfApi().repo_info(name, revision=revision or "main").sha
        next(iter(HfApi().list_repo_tree(name, revision=commit, recursive=True)), None)
    except Exception as error:  # the HTTP client underneath raises its own exception types
        return _status(error) in NO_LISTING
    return False


def download_by_name(name: str, revision: str | None, patterns: Sequence[str], usual: Sequence[str]) -> None:
    """Asks for each of the `usual` file names that a pattern matches."""
    from huggingface_hub import hf_hub_download

    for file in dict.fromkeys(_candidates(patterns, usual)):
        try:
            hf_hub_download(name, str(file), revision=revision)
        except Exception as error:
            if _status(error) != HTTPStatus.NOT_FOUND:
                raise


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, if a server answered."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    return _status(error.__cause__) if response is None else response.status_code


def _candidates(patterns: Sequence[str], usual: Sequence[str]) -> Iterator[PurePosixPath]:
    for pattern in map(PurePosixPath, patterns):
        if "*" not in str(pattern):
            yield pattern
        elif "*" not in str(pattern.parent):
            yield from (pattern.with_name(file) for file in usual if fnmatch(file, pattern.name))
