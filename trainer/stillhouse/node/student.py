"""The student as ComfyUI runs a model: it computes in fp32, wherever its weights are and whatever their type."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.ops
import torch
import transformers
from torch import Tensor, nn
from torch.func import functional_call

from ..models.modeling_stillhouse import Bridge, Layer, StillhouseConfig, StillhouseEncoder
from .student_file import Refusal, StudentFile

TOLERANCE = 2e-3  # of each token's norm, between two CPUs in fp32


class _Encoder(StillhouseEncoder):
    dtype, device = torch.float32, torch.device("meta")  # with no device of its own, it computes on that of the ids
    # The file has each weight's type, and transformers 4 takes no patterns here.
    _keep_in_fp32_modules_strict = ()  # type: ignore[assignment]

    def forward(self, ids: Tensor, mask: Tensor | None) -> dict[Layer, Tensor]:  # type: ignore[override]
        return self.states(ids, mask)


class Student(nn.Module):
    def __init__(self, file: StudentFile) -> None:
        super().__init__()
        try:
            self.model = _built(file)
            difference = largest_difference(self.side_by_side(torch.tensor(file.check["ids"])), file.extras["check"])
        except (ImportError, ValueError, TypeError, AttributeError, RuntimeError) as error:
            raise _other_transformers(file, str(error)) from error
        if not difference <= TOLERANCE:
            raise _other_transformers(file, f"its states differ by {difference:.1%} from those that it was saved with")
        self.outputs = self.model.outputs

    def forward(self, ids: Tensor, mask: Tensor | None) -> dict[Layer, Tensor]:
        """ComfyUI's layers fetch their own weights. It may have left any other tensor on the host."""
        others = {
            f"{path}.{name}": tensor.to(ids.device, torch.float32 if tensor.is_floating_point() else None)
            for path, module in self.model.named_modules()
            if not hasattr(module, "comfy_cast_weights")
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        }
        with torch.no_grad():
            return functional_call(self.model, others, (ids, mask), tie_weights=False)

    def side_by_side(self, ids: Tensor) -> Tensor:
        """All that it learned of one text: [L, layers * D]."""
        return torch.cat(list(self(ids[None], None).values()), -1)[0]


def largest_difference(states: Tensor, right: Tensor) -> float:
    """Of any one token, as a share of its norm."""
    return float(((states - right).norm(dim=-1) / right.norm(dim=-1)).max())


def _built(file: StudentFile) -> _Encoder:
    with _without_parameters():
        # Without `strict`, a prompt may be longer than the student's context.
        model = _Encoder(StillhouseConfig(**file.config, strict=False))
    model.load_state_dict(file.weights, assign=True)
    model.student.config.use_cache = False  # transformers 4 has encoders that refuse to be told so in the call
    if model.config.bridge:
        tokenizers = file.text("teacher_tokenizer"), file.text("student_tokenizer")
        model.bridge = Bridge(*tokenizers, model.config.bridge["context"])
    _use_comfyuis_layers(model)
    return model.eval().requires_grad_(False)


@contextmanager
def _without_parameters() -> Iterator[None]:
    """Buffers are still made, since a file lacks those that a model works out for itself."""

    def hollow(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

    with nn.modules.module.register_module_parameter_registration_hook(hollow):  # type: ignore[arg-type]
        yield


def _use_comfyuis_layers(model: _Encoder) -> None:
    """Those are the ones that it can offload."""
    layers, embedding = comfy.ops.manual_cast, model.get_input_embeddings().weight
    table = layers.Embedding(*embedding.shape, device="meta")  # type: ignore[misc]
    table.weight = embedding
    for parent in list(model.modules()):
        for name, old in parent.named_children():
            if type(old) is nn.Linear:
                setattr(parent, name, _linear(layers, old))
            elif type(old) is nn.Embedding and old.weight.data_ptr() == table.weight.data_ptr():
                setattr(parent, name, table)  # T5 has it under two names
    table.register_forward_hook(lambda _, __, rows: rows.float())


def _linear(layers: Any, old: nn.Linear) -> nn.Module:
    new = layers.Linear(old.in_features, old.out_features, bias=old.bias is not None, device="meta")
    new.weight, new.bias = old.weight, old.bias
    return new


def _other_transformers(file: StudentFile, problem: str) -> Refusal:
    student = file.config["student"]
    return Refusal(
        f"this student, a {student['class']}, does not run rightly with transformers {transformers.__version__}: "
        f"{problem}. Run `python -m pip install --upgrade transformers` with ComfyUI's own Python"
    )
