"""`answers.check`: whether an answer to a record is right."""

import inspect
import re
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stillhouse.corpus.readers.records import text_of
from stillhouse.errors import BadRecord, UserError, first_line
from stillhouse.files import storage
from stillhouse.recipe.answers import Answers

Columns = dict[str, Any]  # a record, with its keys in lower case
Judge = Callable[[str, Columns], object]
NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)])[-\u2212\u2013][$€£]?)?   # after a digit, a dash is a range or a subtraction
    ((?P<whole>\d+)[ ](?=\d+/[1-9]))?
    (?P<value>(\d{1,3}(,\d{3})+(?!\d)|\d+)(\.\d+)?([eE][-+]?\d{1,3}(?!\d))? | (?<![\w.])\.\d+)
    (/(?P<divisor>[1-9]\d*))?
    """,
    re.VERBOSE,
)
# Each of LaTeX's spellings, and its plain one.
LATEX = {
    r"(?<=\d)(\{,\}|\\,)(?=\d{3})": ",",
    r"(?<=\d)(?=\\[dt]?frac)": " ",
    r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
    r"(?<=[a-z])\}?\^\{?[23]\b": "",  # the power of a unit, as in m^2
}
ONLY_FIGURES = re.compile(r"[-\d\s.,'()]+")


@dataclass(frozen=True)
class Check:
    name: str
    judge: Judge
    fingerprint: str  # of all that decides its verdicts

    def passes(self, answer: str, record: Columns, place: str, is_cut: bool = False) -> bool:
        """`place` is the record's file and line."""
        if is_cut and self.name == "last_number":  # its last number was yet to come
            return False
        try:
            verdict = self.judge(answer, dict(record))
            if verdict in (True, False):
                return bool(verdict)
        except BadRecord as error:
            raise UserError(f"{place}: {error}") from None
        except Exception as error:  # the user's function can raise anything
            raised = f"{type(error).__name__} ({first_line(error)})"
            raise UserError(f"{place}: {self.name} raised {raised} for the answer {answer!r:.200}") from error
        raise UserError(f"{place}: {self.name} returned {verdict!r:.60}; it should return True or False")


def last_number(text: str) -> Decimal | None:
    for spelling, plain in LATEX.items():
        text = re.sub(spelling, plain, text)
    found = [*NUMBER.finditer(text)]
    if not found:
        return None
    value = Decimal(found[-1]["value"].replace(",", "")) / Decimal(found[-1]["divisor"] or 1)
    value += Decimal(found[-1]["whole"] or 0)
    return -value if found[-1]["minus"] else value


def _reference(column: str, record: Columns) -> str:
    value = record.get(column.strip().lower())
    if reference := text_of(str(value) if isinstance(value, bool) else value, repr(column)).strip():
        return reference
    if column.strip().lower() in record:
        raise BadRecord(
            f"{column!r} is empty, and answers.check needs the right answer; fill it in or remove the record"
        )
    raise BadRecord(
        f"answers.check needs the right answer under {column!r}, and the record has only "
        f"{', '.join(name for name, value in record.items() if value not in (None, '')):.300}. "
        "Name its column in answers.reference, or train on all answers with answers.check=null"
    )


def _has_the_last_number(column: str, answer: str, record: Columns) -> bool:
    reference = _reference(column, record)
    if ONLY_FIGURES.fullmatch(reference) and not NUMBER.fullmatch(reference.removesuffix(".")):
        raise BadRecord(f"{column!r} is {reference!r:.60}, which can be read in two ways; write a number as -1250.5")
    if last_number(reference) is None:
        raise BadRecord(f"{column!r} has no number: {reference!r:.60}; to compare texts, set answers.check=exact")
    return last_number(answer) == last_number(reference)


def _is_exact(column: str, answer: str, record: Columns) -> bool:
    return answer.strip() == _reference(column, record)


BUILT_IN = {"last_number": _has_the_last_number, "exact": _is_exact}


def load_check(settings: Answers | None) -> Check | None:
    if not (settings and settings.check):
        return None
    name = settings.check
    if name in BUILT_IN:
        return Check(name, partial(BUILT_IN[name], settings.reference), storage.fingerprint([name, settings.reference]))
    module, _, function = name.partition(":")
    file = None if module == "__main__" else _file_of(module)
    source = file.read_text("utf-8", errors="replace") if file else ""
    judge = (_defined_in(file, module, source) if file else vars(sys.modules["__main__"])).get(function)
    if not callable(judge):
        raise UserError(f"answers.check: {module} has no function called {function}")
    return Check(name, judge, storage.fingerprint([name, source or inspect.getsource(judge)]))


def _file_of(module: str) -> Path:
    """It is looked for in the working directory, and then where Python looks."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # for the modules that it imports
    if (file := Path.cwd() / f"{module.replace('.', '/')}.py").is_file():
        return file
    with suppress(ModuleNotFoundError):
        if (spec := find_spec(module)) and spec.has_location:
            return Path(str(spec.origin))
    raise UserError(f"answers.check: there is no module {module} in {Path.cwd()} or on Python's path")


@cache
def _defined_in(file: Path, module: str, _source: str) -> dict[str, Any]:
    """An import would keep giving a notebook the function as it was before an edit."""
    return runpy.run_path(str(file), run_name=module)
