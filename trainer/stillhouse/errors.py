"""Failures that end in a message instead of a traceback."""

import re

# safetensors, tokenizers, NumPy and torch each report a failed write in a general exception.
WRITE_ERROR = re.compile(r"\(os error \d+\)|file write failed|unexpected pos \d+|iostream error|\d+ requested and")


class Failure(Exception):
    """The job cannot go on, and the message says why."""

    status = 1


class UserError(Failure):
    """A mistake in the recipe, the command or the files. The message names the cause and the way out."""

    status = 2


class NoAnswers(UserError):
    """The prompts are sound, but there are no answers to them that could be trained."""


class BadRecord(UserError):
    """One record is unusable; `data.bad_records: skip` passes over it."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def is_write_error(error: BaseException) -> bool:
    """Whether the file system is the cause, and not a bug."""
    return not isinstance(error, Failure) and bool(getattr(error, "errno", None) or WRITE_ERROR.search(str(error)))
