"""Building a ComfyUI `CLIP` around a student. The teacher is built on the meta device, and so takes no memory."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import comfy.sd
import torch
from comfy.supported_models_base import ClipTarget
from torch import Tensor, nn

from ..models.modeling_stillhouse import output_name
from . import families
from .families import Family
from .student import largest_difference
from .student_file import Refusal, StudentFile, header_of
from .transformer import Transformer

TOLERANCE = 2e-2  # of each token's norm, between a CPU and whatever ComfyUI computes on
POOLED_WIDTH = 768  # clip_l's


def load(path: Path, type_name: str, others: list[Path], embeddings: list[str]) -> Any:
    """`others` are the files of the encoders beside it, and `embeddings` the folders of textual inversions."""
    file = StudentFile.read(path)
    family = _family(file, type_name)
    if others and not family.beside:
        raise Refusal(f"{family.title} has no second text encoder; set `other` to none")
    beside = _load_beside(others, family, embeddings) if others else None
    with _expecting_comfyuis_inside(family):
        clip = _build(file, family, beside, embeddings)
        _check(clip, file, family)
    return clip


def _family(file: StudentFile, type_name: str) -> Family:
    own = families.BY_TITLE[file.family]
    if not (family := families.of_type(type_name, own.model_type)):
        wanted = [f"the {f.model_type} encoder of {f.title}" for f in families.FAMILIES if type_name in f.types]
        raise Refusal(
            f"this student replaces the {own.model_type} encoder of {own.title} ({file.teacher}), and the type "
            f"{type_name} needs {' or '.join(wanted) or 'one that we do not know'}; set `type` to {own.types[0]}"
        )
    if family.padded_to and file.config["reading"]["padding"] != "unmasked":
        raise Refusal(
            f"this student is for {own.title}, and has not learned the padding of {family.title}; "
            f"set `type` to {own.types[0]}"
        )
    return family


def _load_beside(paths: list[Path], family: Family, embeddings: list[str]) -> Any:
    """As SD3, ComfyUI loads whichever of clip_l and clip_g it is given."""
    for path in paths:
        if not _is_a_clip(path):
            raise Refusal(f"{path.name} is not {' or '.join(family.beside)}, which {family.title} has beside its T5")
    load_clip = _with_plain_offloading(comfy.sd.load_clip)
    beside = load_clip([str(path) for path in paths], embeddings, comfy.sd.CLIPType.SD3)
    found = [name for name in family.beside if getattr(beside.cond_stage_model, name, None) is not None]
    if len(found) != len(paths):
        names = " and ".join(path.name for path in paths)
        raise Refusal(f"{family.title} has {' and '.join(family.beside)} beside its T5, and got {names}")
    return beside


def _is_a_clip(path: Path) -> bool:
    return any("text_model.encoder." in name or ".resblocks." in name for name in header_of(path))


def _with_plain_offloading(function: Callable[..., Any]) -> Callable[..., Any]:
    """A newer ComfyUI pages weights in from their files unless it is told not to. Ours are in no such file."""
    is_newer = "disable_dynamic" in inspect.signature(function).parameters
    return partial(function, disable_dynamic=True) if is_newer else function


def _build(file: StudentFile, family: Family, beside: Any, embeddings: list[str]) -> Any:
    module = import_module(f"comfy.text_encoders.{family.classes[0]}")
    make_class, tokenizer = (getattr(module, name) for name in family.classes[1:])
    loaded = {name: getattr(beside and beside.cond_stage_model, name, None) for name in family.beside}

    def model(device: object, **options: Any) -> nn.Module:
        whole = make_class()(device="meta", **options)
        ours = getattr(whole, family.key)
        if not isinstance(ours.transformer, nn.Module):
            raise TypeError(f"{family.key}.transformer is no module")
        ours.transformer = Transformer(file, ours.special_tokens["pad"])
        ours.num_layers = ours.transformer.num_layers
        for name, other in loaded.items():
            _put_beside(whole, name, other, family)
        return whole

    data = {"spiece_model": file.extras["sentencepiece"]} if family.needs_sentencepiece else {}
    make_clip = _with_plain_offloading(comfy.sd.CLIP)
    clip = make_clip(ClipTarget(tokenizer, model), embedding_directory=embeddings, tokenizer_data=data)
    for name in (name for name, other in loaded.items() if other is not None):
        setattr(clip.tokenizer, name, getattr(beside.tokenizer, name))  # a long CLIP has more positions
    return clip


def _put_beside(whole: nn.Module, name: str, other: Any, family: Family) -> None:
    if other is not None:
        getattr(whole, name).transformer = other.transformer
    elif len(family.beside) > 1:  # SD3 does without any of its encoders
        setattr(whole, name, None)
    else:
        logging.warning(f"Stillhouse: {family.title} gets zeros in place of {name}. Choose that file as `other`")
        setattr(whole, name, _Zeros())


class _Zeros(nn.Module):
    """In place of Flux's clip_l. Zeros are what ComfyUI gives SD3 for one that is left out."""

    def encode_token_weights(self, _: object) -> tuple[None, Tensor]:
        return None, torch.zeros(1, POOLED_WIDTH)

    def set_clip_options(self, *_: object) -> None:
        pass

    reset_clip_options = set_clip_options


def _check(clip: Any, file: StudentFile, family: Family) -> None:
    """Encodes a prompt as CLIP Text Encode does. It must get the ids of training, and give the student's states."""
    ours, right_ids = getattr(clip.cond_stage_model, family.key).transformer, file.check["ids"]
    tokens = clip.tokenize(file.check["text"])
    ids = torch.tensor([token for token, *_ in tokens[family.key][0]])
    ((conditioning, _),) = clip.encode_from_tokens_scheduled(tokens)
    if ids[ids != ours.pad_id].tolist() != right_ids:
        raise Refusal(
            f"for {family.title}, ComfyUI turns a prompt into other tokens than this student learned from "
            f"{file.teacher}. It has {ids[: len(right_ids)].tolist()} in place of {right_ids}"
        )
    read = ids if family.padded_to else ids[: len(right_ids)]
    # The conditioning ends with the last of the ids. Before that it may have lost a template, or gained CLIP's states.
    first = max(len(ids) - conditioning.shape[1], 0)
    if first < file.check["first"]:
        raise ValueError("it reads a part of the template that was not learned")
    found = conditioning[0, first - len(ids) :][: len(read) - first].float().cpu()
    right = ours.student.side_by_side(read)[first:]
    if found.shape != right.shape or not largest_difference(found, right) <= TOLERANCE:
        raise ValueError(f"its conditioning is not the student's {', '.join(map(output_name, ours.outputs.layers))}")


@contextmanager
def _expecting_comfyuis_inside(family: Family) -> Iterator[None]:
    try:
        yield
    except (Refusal, torch.cuda.OutOfMemoryError):
        raise
    except Exception as error:  # whatever has changed may fail in any way
        raise Refusal(
            f"this ComfyUI does not encode for {family.title} as the Stillhouse node expects: {error}. "
            "Update both, and run `stillhouse export --comfyui` again. Until then, use the original encoder"
        ) from error
