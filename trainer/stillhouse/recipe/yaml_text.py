"""YAML as people type it, in a recipe file or in the value of an override."""

import re
from types import NoneType
from typing import Any

import yaml

from stillhouse.recipe import text_fields

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
NULLS = ("", "~", "null", "Null", "NULL", "None")  # sweep agents write None


class Loader(yaml.SafeLoader):
    """Reads `3e-4` as a number and a date as text. Refuses a repeated key, and nesting without end."""

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._sizes: dict[int, int] = {}  # by the id of each finished node, its values with aliases written out

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        mark = self.peek_event().start_mark
        if self._depth == MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"it is nested deeper than {MAX_DEPTH} levels", problem_mark=mark)
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._sizes[id(node)] = 1 + sum(self._sizes[id(child)] for child in _children(node))
        if id(node) not in self._sizes:
            raise yaml.MarkedYAMLError(problem="an alias is inside what it stands for", problem_mark=mark)
        if self._sizes[id(node)] > MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it has over {MAX_VALUES:,} values", problem_mark=mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError):  # PyYAML passes on the errors of int() and the like
            problem = f"cannot read {node.value[:40]!r}; quote it if it is text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for name, _ in node.value:
            if str(name.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {name.value} appears twice", problem_mark=name.start_mark)
            seen.add(str(name.value))
        return super().construct_mapping(node, deep)


Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d[\d_]*\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _children(node: yaml.Node | None) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def read_yaml(content: str | bytes, annotation: Any) -> Any:
    """`annotation` is the type that the content should have. It says which values are text."""
    node = yaml.compose(content, Loader)
    if node is None:
        return None
    return Loader("").construct_document(text_fields.with_text_kept(node, annotation))


def read_override(text: str, annotation: Any) -> Any:
    """The value after an override's `=`. A text field takes it as typed, and any other reads it as YAML."""
    is_text = text_fields.takes_text(annotation)
    if text in NULLS and (not is_text or NoneType in text_fields.options(annotation)):
        return None
    try:
        if is_text and not _is_quoted_or_structured(text, annotation):
            return text
        value = read_yaml(text, annotation)
    except yaml.YAMLError:
        return text
    # Text with a colon in it, such as `Describe: {prompt}`, is not meant as a mapping.
    return text if isinstance(value, dict) and not text.lstrip().startswith("{") else value


def _is_quoted_or_structured(text: str, annotation: Any) -> bool:
    """Whether all of the text is in quotes, or is a list or a mapping where the field takes one."""
    node = yaml.compose(text, Loader)
    if node is None or text[node.end_mark.index :].strip():  # YAML would drop the rest as a comment
        return False
    if isinstance(node, yaml.ScalarNode):
        return text.lstrip().startswith(("'", '"'))
    if isinstance(node, yaml.SequenceNode):
        return text_fields.item_type(annotation) is not None
    return text_fields.takes_mapping(annotation)
