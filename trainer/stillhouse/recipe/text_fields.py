"""Which parts of a recipe are text, according to its schema. YAML alone would read `revision: 0123456` as a number."""

from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import BaseModel

from stillhouse.recipe.source import Source

TEXT_TAG, NULL_TAG, MERGE_TAG = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge"))
TEXT_TYPES = (str, Path, Source)  # a source may be written as its path alone


def options(annotation: Any) -> list[Any]:
    """The types that an annotation allows."""
    if get_origin(annotation) is Annotated:
        return options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for part in get_args(annotation) for option in options(part)]
    return [annotation]


def item_type(annotation: Any) -> Any:
    """The type of a list's items, or None if the annotation allows no list."""
    for option in options(annotation):
        if get_origin(option) in (list, tuple, set):
            return get_args(option)[0]
    return None


def member_type(annotation: Any, name: str) -> Any:
    """The type one level down, under a key or a position. It is Any where the schema does not say."""
    if item := item_type(annotation):
        return item if name.isdigit() else member_type(item, name)  # a lone item needs no list around it
    for option in options(annotation):
        if get_origin(option) is dict:
            return get_args(option)[1]
        if name in _fields(option):
            return option.model_fields[name].annotation
    return Any


def takes_text(annotation: Any) -> bool:
    """Whether a single value here can only be meant as text."""
    allowed = [option for option in options(item_type(annotation) or annotation) if option is not NoneType]
    has_text = any(option in TEXT_TYPES for option in allowed)
    return has_text and all(option in TEXT_TYPES or get_origin(option) is Literal for option in allowed)


def takes_mapping(annotation: Any) -> bool:
    allowed = options(item_type(annotation) or annotation)
    return any(get_origin(option) is dict or _fields(option) for option in allowed)


def _fields(option: Any) -> dict[str, Any]:
    return option.model_fields if isinstance(option, type) and issubclass(option, BaseModel) else {}


def with_text_kept(node: yaml.Node, annotation: Any) -> yaml.Node:
    """A copy of parsed YAML in which the values of text fields will stay as they are written."""
    if annotation is Any:
        return node
    if isinstance(node, yaml.SequenceNode):
        items = [with_text_kept(item, item_type(annotation) or Any) for item in node.value]
        return yaml.SequenceNode(node.tag, items, node.start_mark)
    if isinstance(node, yaml.MappingNode) and takes_mapping(annotation):
        pairs = [_pair(name, value, annotation) for name, value in node.value]
        return yaml.MappingNode(node.tag, pairs, node.start_mark)
    if not takes_text(annotation) or node.tag == NULL_TAG:
        return node
    if isinstance(node, yaml.ScalarNode):
        return yaml.ScalarNode(TEXT_TAG, node.value, node.start_mark)
    if node.flow_style and len(node.value) == 1:  # type: ignore[attr-defined]
        name, value = node.value[0]
        if value.value == "":  # `template: {prompt}`
            return yaml.ScalarNode(TEXT_TAG, f"{{{name.value}}}", node.start_mark)
    return node


def _pair(name: yaml.Node, value: yaml.Node, annotation: Any) -> tuple[yaml.Node, yaml.Node]:
    if name.tag == MERGE_TAG:
        merged = list[annotation] if isinstance(value, yaml.SequenceNode) else annotation
        return name, with_text_kept(value, merged)
    return with_text_kept(name, str), with_text_kept(value, member_type(annotation, str(name.value)))
