"""Calling a pipeline's own `encode_prompt`, as its `__call__` would, with only its text parts loaded."""

import ast
import inspect
import logging
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor

from stillhouse.engine.meters import is_out_of_memory
from stillhouse.errors import UserError, first_line
from stillhouse.files import storage
from stillhouse.targets.pipeline.parts import Parts

# What `__call__` works out for one prompt with guidance, and has no default for.
ONE_PROMPT = {"batch_size": 1, "num_images_per_prompt": 1, "do_classifier_free_guidance": True}
# Given None for these, a constructor may download a model of its own. We only encode text, so they never run.
FOR_PICTURES = ("safety_checker", "feature_extractor")


class Absent:
    """Stands for a part that is not loaded, such as the denoiser. Pipelines ask for its dtype and its settings."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, settings: dict[str, Any]) -> None:
        self.config = SimpleNamespace(**settings)
        vars(self).update({name: value for name, value in settings.items() if name not in ("dtype", "device")})


def build_pipeline(parts: Parts, encoders: dict[str, torch.nn.Module]) -> Any:
    try:
        import diffusers
    except ImportError:
        raise UserError('teacher.pipeline needs diffusers; run `pip install "diffusers>=0.43"`') from None

    name = parts.index.get("_class_name")
    with quiet_diffusers():
        kind = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not hasattr(kind, "encode_prompt"):
        problem = "has no encode_prompt to ask" if kind else f"is not in diffusers {diffusers.__version__}"
        raise UserError(f"{parts.name}: its class, {name}, {problem}; describe the encoder with teacher.name instead")
    assert kind

    # As in `from_pretrained`, the index has the constructor's plain arguments beside its parts.
    expected = dict(list(inspect.signature(kind.__init__).parameters.items())[1:])
    arguments: dict[str, Any] = {
        name: None for name, parameter in expected.items() if parameter.default is parameter.empty
    }
    given = {name: value for name, value in parts.index.items() if name not in parts.classes and value != [None, None]}
    with quiet_diffusers():
        tokenizers = {name: _load_tokenizer(parts, name) for name in parts.tokenizers}
        arguments |= {name: value for name, value in (given | tokenizers | encoders).items() if name in expected}
        others = parts.classes.keys() - {*parts.tokenizers, *parts.listed_encoders}
        absent = {name: Absent(_settings_of(parts, name)) for name in others if name in expected}
        arguments |= {name: MagicMock() for name in FOR_PICTURES if name in expected}
        try:
            pipeline = kind(**arguments)
        except (AttributeError, ValueError):
            # A few constructors work out picture sizes from a part, without checking for None. They do that last, and
            # if `encode_prompt` needs anything that was not set, it raises.
            pipeline = kind.__new__(kind)
            with suppress(RuntimeError, TypeError, ValueError):
                pipeline.__init__(**arguments | {name: MagicMock() for name in absent})
    vars(pipeline).update(absent)
    return pipeline


def _load_tokenizer(parts: Parts, name: str) -> Any:
    if not (parts.root / name).is_dir():
        return None
    try:
        return parts.class_of(name).from_pretrained(parts.root / name, trust_remote_code=False)
    except (ImportError, ValueError) as error:
        if parts.classes[name][1].endswith("Processor") and not find_spec("torchvision"):
            raise UserError(
                f"{parts.name}: its {name} reads pictures too, so it needs torchvision; "
                f"run `pip install torchvision torch=={torch.__version__.partition('+')[0]}`"
            ) from error
        raise


def _settings_of(parts: Parts, name: str) -> dict[str, Any]:
    config = parts.root / name / "config.json"
    return storage.read_json(config) if config.is_file() else {}


@contextmanager
def quiet_diffusers() -> Iterator[None]:
    """Pipelines warn of each prompt that they cut, and we count those."""
    handlers = [handler for name in ("diffusers", "transformers") for handler in logging.getLogger(name).handlers]
    for handler in handlers:
        handler.addFilter(_is_error)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def ways_to_call(pipeline: Any, given: dict[str, Any]) -> list[dict[str, Any]]:
    """The arguments, but for the prompt, of each call that `__call__` makes to `encode_prompt`."""
    outer, own = (inspect.signature(method).parameters for method in (pipeline.__call__, pipeline.encode_prompt))
    if unknown := [name for name in given if name not in own or name == "prompt"]:
        usable = ", ".join(name for name in own if name in outer and not name.endswith(("prompt", "embeds", "mask")))
        raise UserError(f"teacher.pipeline_args: encode_prompt takes no {unknown[0]}; it takes {usable or 'nothing'}")
    named = {name: p for name, p in own.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and name != "prompt"}
    arguments: dict[str, Any] = {
        name: None for name, parameter in named.items() if parameter.default is parameter.empty
    }
    arguments |= {name: value for name, value in ONE_PROMPT.items() if name in named}
    defaults = {name: outer[name].default for name in named if name in outer}
    arguments |= {
        name: value for name, value in defaults.items() if value is not None and value is not inspect.Parameter.empty
    }
    return [arguments | literals | given for literals in _literal_arguments(pipeline) or [{}]]


def _literal_arguments(pipeline: Any) -> list[dict[str, Any]]:
    """HunyuanDiT, for one, calls `encode_prompt` once for each encoder, with a number that says which."""
    source = textwrap.dedent(inspect.getsource(inspect.unwrap(type(pipeline).__call__)))
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return [
        {item.arg: item.value.value for item in call.keywords if item.arg and isinstance(item.value, ast.Constant)}
        for call in calls
        if getattr(call.func, "attr", None) == "encode_prompt"
    ]


def takes(pipeline: Any, argument: str) -> bool:
    return argument in inspect.signature(pipeline.encode_prompt).parameters


def what_the_denoiser_gets(returned: Any) -> list[Tensor]:
    """The states that `encode_prompt` returned, with zeros wherever the masks that it returned hide them."""
    tensors = list(tensors_in(returned))
    masks = [x for x in tensors if x.ndim == 2 and not x.requires_grad and x.any() and ((x == 0) | (x == 1)).all()]
    states = [x for x in tensors if x.is_floating_point() and x.ndim > 1 and not any(x is mask for mask in masks)]
    visible = []
    for number, x in enumerate(states):
        fitting = [mask for mask in masks if x.ndim > 2 and mask.shape == x.shape[:2]]
        alike = [i for i, other in enumerate(states) if other.ndim > 2 and other.shape[:2] == x.shape[:2]]
        if fitting and len(fitting) in (1, len(alike)):  # prompts and negatives come in the order of their masks
            mask = fitting[alike.index(number) % len(fitting)].to(x.device)
            x = x.masked_fill(mask.reshape(*mask.shape, *[1] * (x.ndim - 2)) == 0, 0)
        visible.append(x)
    return visible


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def cannot_follow(parts: Parts, reason: str) -> UserError:
    return UserError(f"we cannot follow what {parts.name} does with its text encoder: {reason}")


@contextmanager
def following(parts: Parts) -> Iterator[None]:
    """Turns whatever the pipeline's code raises into a refusal."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        raise cannot_follow(parts, f"it raised {type(error).__name__}: {first_line(error)}") from error
