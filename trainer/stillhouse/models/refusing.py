"""Turning what a library raises on a model's files into a refusal. On a bad setting, that can be anything."""

from collections.abc import Iterator
from contextlib import contextmanager

from stillhouse.engine.meters import is_out_of_memory
from stillhouse.errors import Failure, UserError, first_line


@contextmanager
def refusing(what: str) -> Iterator[None]:
    try:
        yield
    except (Failure, BrokenPipeError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in the tokenizers library is no Exception
        if is_out_of_memory(error):
            raise
        raise UserError(f"{what}: {first_line(error)}") from error
