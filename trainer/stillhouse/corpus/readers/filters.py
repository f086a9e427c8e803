"""Record filters such as `score >= 3 and lang in ["en", "de"]`. They are parsed, never evaluated as Python."""

import ast
import operator
from collections.abc import Callable

from stillhouse.corpus.readers.fields import Fields
from stillhouse.corpus.readers.values import AmbiguousNumber, Test, compare, is_in, is_missing, is_not_in, is_true
from stillhouse.errors import BadRecord, UserError

Values = dict[str, object]


COMPARISONS: dict[type, Test] = {
    ast.Eq: operator.eq,
    ast.Is: operator.eq,
    ast.NotEq: operator.ne,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: is_in,
    ast.NotIn: is_not_in,
}
EQUALITY = (operator.eq, operator.ne)
WORDS = {"true": True, "false": False, "none": None, "null": None, "nan": None}


class Filter:
    def __init__(self, text: str) -> None:
        self.text = text
        self.columns: set[str] = set()
        try:
            self._value = self._compile(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
            raise UserError(
                f"cannot read the filter {text!r:.200}; compare columns and values with ==, !=, <, <=, >, >= or in, "
                "and join comparisons with and, or, not"
            ) from None

    def keeps(self, fields: Values) -> bool:
        return is_true(self._value(fields))

    def _compile(self, node: ast.expr) -> Callable[[Values], object]:
        """Turns an expression into a function of a record's fields, and notes the columns that it reads."""
        match node:
            case ast.BoolOp(op, values):
                parts = [self._compile(value) for value in values]
                join = all if isinstance(op, ast.And) else any
                return lambda fields: join(is_true(part(fields)) for part in parts)
            case ast.UnaryOp(ast.Not(), operand):
                inner = self._compile(operand)
                return lambda fields: not is_true(inner(fields))
            case ast.Compare(left, ops, rest):
                pairs = zip(ops, [left, *rest], rest, strict=False)
                steps = [self._comparison(COMPARISONS[type(op)], one, other) for op, one, other in pairs]
                return lambda fields: all(step(fields) for step in steps)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                members = [self._compile(item) for item in items]
                if any(isinstance(item, ast.List | ast.Set | ast.Dict) for item in items):
                    raise ValueError("a list holds plain values")
                return lambda fields: [member(fields) for member in members]
            case ast.Name(name) if name.lower() in WORDS:
                return lambda fields: WORDS[name.lower()]
            case ast.Name(name):
                self.columns.add(name.lower())
                return lambda fields: fields.get(name.lower())
            case ast.Attribute(value, name):
                parent = self._compile(value)
                return lambda fields: _member(parent(fields), name)
        constant = ast.literal_eval(node)
        return lambda fields: constant

    def _comparison(self, test: Test, left: ast.expr, right: ast.expr) -> Callable[[Values], bool]:
        one, other = self._compile(left), self._compile(right)
        if test in EQUALITY and (_says_missing(left) or _says_missing(right)):
            return lambda fields: test(is_missing(one(fields)), is_missing(other(fields)))

        def holds(fields: Values) -> bool:
            a, b = one(fields), other(fields)
            try:
                return compare(test, a, b, isinstance(fields, Fields) and fields.decimal_comma)
            except (TypeError, ValueError) as error:
                reason = f": {error}" if isinstance(error, AmbiguousNumber) else ""
                raise BadRecord(f"the filter {self.text!r} cannot compare {a!r:.60} with {b!r:.60}{reason}") from None

        return holds


def _member(value: object, name: str) -> object:
    return value.get(name) if isinstance(value, dict) else None


def _says_missing(node: ast.expr) -> bool:
    if isinstance(node, ast.Name):
        return WORDS.get(node.id.lower(), True) is None
    return isinstance(node, ast.Constant) and node.value in (None, "")
