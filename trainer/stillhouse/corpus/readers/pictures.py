"""The prompts that made a picture, as ComfyUI and AUTOMATIC1111 write them into a PNG file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stillhouse.corpus.readers.formats import NOT_UTF8, Remark, Rows, is_unicode
from stillhouse.errors import BadRecord

# AUTOMATIC1111 writes the prompt, then any negative, and then a line of settings.
SETTINGS = re.compile(r"^Steps: \d+, [^\n]*\bSeed: .*", re.MULTILINE | re.DOTALL)
NEGATIVE = re.compile(r"^Negative prompt:", re.MULTILINE)
# In ComfyUI's graph: the nodes that encode text, their inputs that hold it, and those of a node that only passes it on.
ENCODER = re.compile(r"text_?encode", re.IGNORECASE)
PROMPT_INPUT = re.compile(r"text(_[lg])?|clip_[lg]|m?t5xx?l|bert|llama|(positive|negative)(_prompt)?|(user_)?prompt")
STRING_INPUTS = ("value", "text", "string", "prompt")
MOST_LINKS = 16

Graph = dict[str, Any]


def read_picture(path: Path) -> Rows:
    """Each prompt and negative once. No pixel is decoded."""
    from PIL.PngImagePlugin import PngImageFile

    if path.suffix.lower() != ".png":
        yield 1, Remark("pictures have no caption and are not PNG files, so no prompt is read from them")
        return
    try:
        with PngImageFile(path) as picture:  # `Image.open` would refuse a very large one
            texts = _texts(picture.info)
    except (OSError, SyntaxError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        yield 1, Remark("pictures are damaged, or their prompts are, and are not read")
        return
    prompts = [text for text in dict.fromkeys(text.strip() for text in texts if text) if text]
    if None in texts:
        yield 1, Remark("pictures have a prompt that a node wrote as it ran, which the file does not keep")
    elif not prompts:
        yield 1, Remark("pictures have no prompt")
    for number, text in enumerate(prompts, 1):
        yield number, text if is_unicode(text) else BadRecord(NOT_UTF8)


def in_parameters(text: str) -> list[str] | None:
    """The prompt and any negative, or None if AUTOMATIC1111 did not write this text."""
    prompts, count = SETTINGS.subn("", text.replace("\r\n", "\n"))
    return [part.strip() for part in NEGATIVE.split(prompts, 1)] if count else None


def _texts(chunks: dict[Any, Any]) -> list[str | None]:
    """None stands for one that cannot be known."""
    if found := in_parameters(chunks.get("parameters", "")):
        return [*found]
    return list(_in_graph(json.loads(chunks["prompt"]))) if chunks.get("prompt", "").startswith("{") else []


def _in_graph(graph: Graph) -> Iterator[str | None]:
    for node in _nodes_that_ran(graph):
        if ENCODER.search(node.get("class_type", "")):
            inputs = node["inputs"].items()
            yield from (_string(graph, value) for name, value in inputs if PROMPT_INPUT.fullmatch(name))


def _nodes_that_ran(graph: Graph) -> list[Graph]:
    """Those that a saved picture depends on. The graph also has the nodes that were left lying around."""
    pending = [name for name, node in graph.items() if "images" in node["inputs"]] or list(graph)
    ran = set(pending)
    while pending:
        links = {value[0] for value in graph[pending.pop()]["inputs"].values() if _is_a_link(graph, value)}
        pending += links - ran
        ran |= links
    return [node for name, node in graph.items() if name in ran]


def _is_a_link(graph: Graph, value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and value[0] in graph


def _string(graph: Graph, value: Any) -> str | None:
    """An input's text. A link is followed through nodes that have no other input, and so can only pass it on."""
    for _ in range(MOST_LINKS):
        if not _is_a_link(graph, value):
            break
        inputs = graph[value[0]]["inputs"]
        value = next((inputs[name] for name in STRING_INPUTS if inputs.keys() == {name}), None)
    return value if isinstance(value, str) else None
