"""Comparing values as a filter means them, whether a file holds them as numbers and booleans or as text."""

import math
import operator
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

Test = Callable[[Any, Any], bool]
ORDER = (operator.lt, operator.le, operator.gt, operator.ge)
BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "y": True, "n": False, "t": True, "f": False}
TRUTHS = BOOLEANS | {"1": True, "1.0": True, "0": False, "0.0": False}
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
GROUPED = re.compile(r"[-+]?\d{1,3}(?P<mark>[,. '])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")
NO_NUMBER = ("", "n/a", "#n/a", "na", "nan", "null", "none", "-")  # how tables say that a number or a flag is missing
Number = int | float | Decimal


class AmbiguousNumber(ValueError):
    """Such as 1,234."""


def is_in(item: object, group: Any) -> bool:
    return item in group


def is_not_in(item: object, group: Any) -> bool:
    return item not in group


def is_missing(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def truth(value: object) -> bool | None:
    """True or false, as JSON or a table writes them. None for anything else."""
    return TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def is_true(value: object) -> bool:
    """Missing and empty values, zero, false and no are false, also where a table holds them as text."""
    if is_missing(value):
        return False
    if not isinstance(value, str):
        return bool(value)
    word = _word(value)
    if NUMBER.fullmatch(word):
        return float(word.replace(",", ".")) != 0
    return BOOLEANS.get(word, word not in NO_NUMBER)


def _word(text: str) -> str:
    """In lower case, with ordinary digits and spaces in place of wide and no-break ones."""
    return unicodedata.normalize("NFKC", text).strip().lower()


def compare(test: Test, left: object, right: object, decimal_comma: bool) -> bool:
    """A missing value fails every comparison, but is `in` a list that has None."""
    if test in (is_in, is_not_in) and isinstance(right, list):
        if left is None:
            return test is is_in and None in right
        is_member = any(compare(operator.eq, left, item, decimal_comma) for item in right)
        return is_member if test is is_in else not is_member
    if left is None or right is None:
        return False
    if test in (is_in, is_not_in):  # a text within a text
        return test(left, right)
    if isinstance(left, str) and isinstance(right, str):
        return test(*_two_texts(left.strip(), right.strip(), test in ORDER, decimal_comma))
    left, right = _like(left, right, decimal_comma), _like(right, left, decimal_comma)
    return not is_missing(left) and not is_missing(right) and test(left, right)


def _two_texts(left: str, right: str, by_order: bool, decimal_comma: bool) -> tuple[object, object]:
    if {left.lower(), right.lower()} <= {"true", "false"}:
        return left.lower(), right.lower()
    if by_order and NUMBER.fullmatch(left) and NUMBER.fullmatch(right):
        return _number(left, decimal_comma), _number(right, decimal_comma)
    return left, right


def _like(value: object, other: object, decimal_comma: bool) -> object:
    """Converts text that is compared with a number or a boolean, because the cells of a table are all text."""
    if not isinstance(value, str) or not isinstance(other, Number):
        return float(value) if isinstance(value, Decimal) else value
    word = _word(value)
    if word in NO_NUMBER:
        return None
    if word in BOOLEANS and (isinstance(other, bool) or word in ("true", "false")):
        return BOOLEANS[word]
    return _number(word, decimal_comma)


def _number(text: str, decimal_comma: bool) -> int | float:
    if THOUSANDS_OR_DECIMALS.fullmatch(text) and not decimal_comma:
        raise AmbiguousNumber("the comma may mark thousands or decimals; write the number without it")
    grouped = GROUPED.fullmatch(text)
    if grouped and not NUMBER.fullmatch(text):  # 1.250,5 or 1 250, where the first mark can only group digits
        text = text.replace(grouped["mark"], "")
    return int(text) if text.isdecimal() else float(text.replace(",", "."))
