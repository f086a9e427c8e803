"""A trained encoder as the one file that the ComfyUI node loads."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from stillhouse.corpus.examples import Examples, iterate
from stillhouse.errors import UserError
from stillhouse.models import locate
from stillhouse.models.modeling_stillhouse import StillhouseEncoder
from stillhouse.models.older_keys import older_rope
from stillhouse.models.public_names import public_name
from stillhouse.node import families
from stillhouse.node.student_file import StudentFile, as_tensor
from stillhouse.recipe.teacher import Teacher
from stillhouse.targets.comfyui import COMFYUI, EMPTY_ROWS
from stillhouse.targets.pipeline.parts import teacher_model

CONFIG_KEYS = ("teacher", "reading", "adapters", "student", "bridge")
SENTENCEPIECE_FILES, SENTENCEPIECE_TENSOR = ("spiece.model", "tokenizer.model"), "spiece_model"


def empty_rows(examples: Examples) -> dict[str, list[list[float]]]:
    """The teacher's states for them, as a checkpoint keeps them."""
    return {
        one.kind: one.y.float().tolist() for one in iterate(examples) if one.kind in EMPTY_ROWS and one.y is not None
    }


def family_of(targets: dict[str, Any]) -> families.Family:
    if facts := targets["prompts"].get(COMFYUI):
        return families.BY_TITLE[facts["family"]]
    raise UserError(
        "this run was not trained on prompts as ComfyUI reads them, so nothing says that it holds there. Train with "
        "`stillhouse launch/recipes/comfyui.yaml teacher.pipeline=PIPELINE`, which reuses what the teacher has computed"
    )


def student_file(
    encoder: StillhouseEncoder, targets: dict[str, Any], teacher: Teacher, dtype: torch.dtype
) -> StudentFile:
    """It rounds the encoder's student to `dtype`."""
    family, check = family_of(targets), targets["prompts"][COMFYUI]["check"]
    config = {key: getattr(encoder.config, key) for key in CONFIG_KEYS}
    if not config["student"]["module"].startswith("transformers."):
        raise UserError("this student has code of its own, and the node runs none; train one that transformers has")
    settings = config["student"]["config"]
    settings |= older_rope(encoder.student.config.to_dict().get("rope_parameters") or {})

    narrow = _narrow_weights(encoder)
    for weight in narrow:
        weight.data = weight.data.to(dtype).float()
    with torch.no_grad():
        states = encoder.eval().states(torch.tensor([check["ids"]]), None)
    for weight in narrow:
        weight.data = weight.data.to(dtype)

    extras = {"check": torch.cat(list(states.values()), -1)[0]}
    if not extras["check"].isfinite().all():
        raise UserError("this student has weights that are too large for fp16; use --dtype bf16")
    extras |= {kind: torch.tensor(rows) for kind, rows in targets["empty_rows"].items()}
    if family.needs_sentencepiece:
        extras["sentencepiece"] = _sentencepiece(teacher, family)
    if encoder.bridge:
        tokenizers = (as_tensor(text.encode()) for text in encoder.bridge.texts)
        extras |= zip(("teacher_tokenizer", "student_tokenizer"), tokenizers, strict=True)
    name = teacher.weights_file.name if teacher.weights_file else public_name(targets["pipeline"]["name"])
    return StudentFile(config, family.title, name, check, encoder.state_dict(), extras)


def _narrow_weights(encoder: StillhouseEncoder) -> list[torch.nn.Parameter]:
    """The student's, less those that transformers keeps in fp32, since T5 would compute in their type."""
    wide = encoder.student._keep_in_fp32_modules or ()
    return [weight for name, weight in encoder.student.named_parameters() if not set(wide) & set(name.split("."))]


def _sentencepiece(teacher: Teacher, family: families.Family) -> Tensor:
    """The tokenizer in the form that ComfyUI reads. Its own encoder files have that, and so do the pipelines."""
    file = teacher.weights_file
    if file and file.is_file() and file.suffix.lower() != ".gguf":
        with safe_open(file, "pt", backend="pread") as opened:
            for name in (name for name in opened.offset_keys() if name.endswith(SENTENCEPIECE_TENSOR)):
                return opened.get_tensor(name)
    folder = locate.fetch_tokenizer(teacher_model(teacher)) if teacher.pipeline else Path()
    for file in filter(Path.is_file, (folder / name for name in SENTENCEPIECE_FILES if teacher.pipeline)):
        return as_tensor(file.read_bytes())
    raise UserError(
        f"for {family.title}, ComfyUI needs the tokenizer as a SentencePiece model, and the teacher has none here. "
        "Add teacher.weights=FILE with ComfyUI's own .safetensors, or teacher.pipeline=PIPELINE with the original"
    )
