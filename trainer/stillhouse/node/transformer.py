"""What takes the place of the teacher inside a ComfyUI `CLIP`. All around it is ComfyUI's own."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.modeling_stillhouse import BEFORE_NORM, LAST, Layer, output_name
from .student import Student
from .student_file import Refusal, StudentFile


class IdsAsEmbeddings(nn.Module):
    """ComfyUI embeds the ids itself and hands over the embeddings. So each of ours is the id, a one, and zeros."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.weight = nn.Parameter(torch.zeros(1), requires_grad=False)  # ComfyUI computes where this is

    def forward(self, ids: Tensor, **_: object) -> Tensor:
        return F.pad(torch.stack([ids, torch.ones_like(ids)], -1).float(), (0, self.width - 2))

    def ids_of(self, embeds: Tensor) -> Tensor:
        ids = embeds[..., 0].long()
        if not torch.equal(embeds, self(ids)):
            raise Refusal(
                "ComfyUI gave the student something other than plain tokens. Take any `embedding:` out of the prompt. "
                "If there is none, this ComfyUI has changed, and needs a newer Stillhouse"
            )
        return ids


class Unlearned:
    """An output that ComfyUI is handed, and may or may not use."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __getattr__(self, _: str) -> NoReturn:
        raise Refusal(self.reason)


class Transformer(nn.Module):
    def __init__(self, file: StudentFile, pad_id: int) -> None:
        super().__init__()
        self.student, self.pad_id = Student(file), pad_id
        self.family, self.outputs = file.family, self.student.outputs
        self.num_layers = self.outputs.depth
        self.embeddings = IdsAsEmbeddings(file.config["teacher"]["hidden_size"])
        self.empty_rows = {name: file.extras[name] for name in ("masked", "padding") if name in file.extras}

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings

    def preprocess_embed(self, *_: object, **__: object) -> NoReturn:
        raise Refusal("a student reads only text; for a node that encodes pictures, use the original encoder")

    def forward(
        self,
        _: None,
        mask: Tensor | None,
        *,
        embeds: Tensor,
        intermediate_output: int | list[int] | str | None,
        final_layer_norm_intermediate: bool,
        **__: object,
    ) -> tuple[Any, Any]:
        """Returns the last layer and the one that is asked for, [B, L, D]; or several, [B, layers, L, D]."""
        ids = self.embeddings.ids_of(embeds)
        rows = [self._states(row, None if mask is None else mask[number]) for number, row in enumerate(ids)]
        by_layer = torch.stack(rows).chunk(len(self.outputs.layers), -1)
        states = dict(zip(map(self._numbered, self.outputs.layers), by_layer, strict=True))

        def layers(*asked: Layer) -> Any:
            if any(layer not in states for layer in asked):
                return Unlearned(self._not_learned(asked))
            return torch.stack([states[layer] for layer in asked], 1) if len(asked) > 1 else states[asked[0]]

        if intermediate_output is None:
            return layers(LAST), None
        return layers(LAST), layers(*self._asked(intermediate_output, final_layer_norm_intermediate))

    def _states(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        """One text's layers side by side: [L, layers * D]."""
        length = len(ids) if mask is None else int(mask.sum())
        if mask is not None and not mask[:length].all():
            raise Refusal("this text begins with padding, which a student has not learned")
        if (empty := self._empty_row(ids, length)) is not None:
            return empty
        if mask is None and ids[-1] == self.pad_id and self.outputs.padding != "unmasked":
            raise Refusal(
                f"this student is for {self.family}, and has not learned padding that has no mask. "
                "Set min_padding and min_length to 0 in T5TokenizerOptions, or use a student for Flux.1"
            )
        if length < len(ids) and self.outputs.padding == "masked":
            return torch.cat(list(self.student(ids[None], mask[None]).values()), -1)[0]  # type: ignore[index]
        return F.pad(self.student.side_by_side(ids[:length]), (0, 0, 0, len(ids) - length))

    def _empty_row(self, ids: Tensor, length: int) -> Tensor | None:
        """Prompt weights move a token's states away from those of an empty row at the same position.

        Where all of that row is padding, or all but one token is masked, its states are the same at any length.
        So the file has the teacher's own, for the first position and for the others.
        """
        kind = "padding" if ids[0] == self.pad_id else "masked" if length == 1 else None
        if kind not in self.empty_rows or not (ids[1:] == self.pad_id).all():
            return None
        return self.empty_rows[kind].to(ids.device)[torch.arange(len(ids), device=ids.device).clamp(max=1)]

    def _numbered(self, layer: Layer) -> Layer:
        """The last of transformers' hidden states is after the final norm."""
        return LAST if layer == self.num_layers else layer

    def _asked(self, asked: int | list[int] | str, normalised: bool) -> list[Layer]:
        """As transformers numbers them. In ComfyUI, a list is of layers' inputs, and one number of a layer's output."""
        depth = self.num_layers
        if isinstance(asked, int):
            number = asked + 1 + (depth if asked < 0 else 0)
            if number == depth:
                return [LAST if normalised else BEFORE_NORM]
            layers: list[Layer] = [number]
        else:
            layers = [self._numbered(n) for n in (range(depth + 1) if isinstance(asked, str) else sorted(asked))]
        return [f"{output_name(layer)} after the final norm" if normalised else layer for layer in layers]

    def _not_learned(self, asked: tuple[Layer, ...]) -> str:
        return (
            f"ComfyUI asks for {', '.join(map(output_name, asked))}, and this student for {self.family} learned "
            f"{self.outputs.names}. Choose the student's own type, and take out any CLIP Set Last Layer node"
        )
