"""The R² between two `CLIP`s on one prompt. It leaves out the same tokens as a run's report does."""

from typing import Any

import torch
from torch import Tensor

from .families import template_around
from .student_file import Refusal
from .transformer import Transformer


def compare(original: Any, student: Any, text: str) -> dict[str, float]:
    """Of the prompt's own tokens, and of all that the denoiser gets of this encoder. Each is about its own mean."""
    key, ours = _replaced_in(student)
    ids, empty = (_ids(student, key, prompt) for prompt in (text, ""))
    if key not in original.tokenize(text) or _ids(original, key, text) != ids:
        raise Refusal("the two do not read this prompt alike; give both loaders the same type")
    (right, mask), (found, _) = (_states(clip, text, len(ids)) for clip in (original, student))
    if right.shape != found.shape:
        raise Refusal(f"the original gives states of {list(right.shape)}, and the student of {list(found.shape)}")

    text_ids, empty_ids = ([token for token in row if token != ours.pad_id] for row in (ids, empty))
    before, after = template_around(text_ids, empty_ids)
    positions = torch.arange(len(ids))[-len(right) :]
    is_own = (positions >= before) & (positions < len(text_ids) - after)
    is_read = right.any(1) if mask is None or ours.outputs.padding == "masked" else mask
    if is_own.sum() < 2:
        raise Refusal("this prompt is too short for an R²; write a few words more")
    return {"own": _r2(found[is_own], right[is_own]), "all": _r2(found[is_read], right[is_read])}


def _replaced_in(student: Any) -> tuple[str, Transformer]:
    for key, encoder in student.cond_stage_model.named_children():
        if isinstance(getattr(encoder, "transformer", None), Transformer):
            return key, encoder.transformer
    raise Refusal("connect `student` to a Stillhouse Loader, and `original` to ComfyUI's own")


def _ids(clip: Any, key: str, text: str) -> list[int]:
    return [token for token, *_ in clip.tokenize(text)[key][0]]


def _states(clip: Any, text: str, length: int) -> tuple[Tensor, Tensor | None]:
    """Those of the replaced encoder, which come last; and their mask, if there is one."""
    ((states, more),) = clip.encode_from_tokens_scheduled(clip.tokenize(text))
    mask = more.get("attention_mask")
    return states[0, -length:].float().cpu(), None if mask is None else mask[0, -length:].bool().cpu()


def _r2(found: Tensor, right: Tensor) -> float:
    return 1 - float((found - right).square().sum() / (right - right.mean(0)).square().sum())
