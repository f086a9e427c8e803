"""Record filters such as `score >= 3 and lang in ["en", "de"]`. They are parsed, never evaluated as Python."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from stillhouse.errors import BadRecord, UserError

Fields = dict[str, object]
COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, group: item in group,
    ast.NotIn: lambda item, group: item not in group,
}
WORDS = {"true": True, "false": False}


class Filter:
    def __init__(self, text: str) -> None:
        self.text = text
        self.columns: set[str] = set()
        try:
            self.keeps = self._compile(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, ValueError, KeyError, RecursionError):
            raise UserError(
                f"cannot read the filter {text!r}; compare columns and values with ==, !=, <, <=, >, >= or in, "
                "and join comparisons with and, or, not"
            ) from None

    def _compile(self, node: ast.expr) -> Callable[[Fields], object]:
        """Turns an expression into a function of a record's fields, and notes the columns that it reads."""
        match node:
            case ast.BoolOp(op, values):
                parts = [self._compile(value) for value in values]
                join = all if isinstance(op, ast.And) else any
                return lambda fields: join(part(fields) for part in parts)
            case ast.UnaryOp(ast.Not(), operand):
                inner = self._compile(operand)
                return lambda fields: not inner(fields)
            case ast.Compare(left, ops, rest):
                sides = [self._compile(side) for side in (left, *rest)]
                tests = [COMPARISONS[type(op)] for op in ops]
                return lambda fields: all(
                    self._compare(test, sides[i](fields), sides[i + 1](fields)) for i, test in enumerate(tests)
                )
            case ast.Name(name) if name.lower() in WORDS:
                return lambda fields: WORDS[name.lower()]
            case ast.Name(name):
                self.columns.add(name.lower())
                return lambda fields: _truth(fields.get(name.lower()))
            case ast.Attribute(value, name):
                parent = self._compile(value)
                return lambda fields: _member(parent(fields), name)
        constant = ast.literal_eval(node)
        return lambda fields: constant

    def _compare(self, test: Callable[[Any, Any], bool], left: object, right: object) -> bool:
        if left is None or right is None:
            return False
        try:
            return test(_like(left, right), _like(right, left))
        except (TypeError, ValueError):
            raise BadRecord(f"the filter {self.text!r} cannot compare {left!r} with {right!r}") from None


def _member(value: object, name: str) -> object:
    return value.get(name) if isinstance(value, dict) else None


def _truth(value: object) -> object:
    """Reads the texts "true" and "false", in any case, as booleans. Other values pass unchanged."""
    return WORDS.get(value.lower(), value) if isinstance(value, str) and len(value) < 6 else value


def _like(value: object, other: object) -> object:
    """Converts text to a number if it is compared with one, because the cells of a table are all text."""
    sample = other[0] if isinstance(other, list | tuple) and other else other
    return float(value) if isinstance(value, str) and isinstance(sample, int | float) else value
