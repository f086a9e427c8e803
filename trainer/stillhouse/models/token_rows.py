"""Training a few tokens' rows of the embedding and the head, beside a LoRA.

A base model has never seen its chat tokens, so their rows are all alike. A LoRA leaves them frozen, and can then never
make the end token likelier than its twins. peft can train such rows, but it copies the whole head on every pass, and
takes the whole head's gradient. Here the rows are written into the frozen weights, and get only their own gradient.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from stillhouse.files import storage
from stillhouse.models.kernels.head import Head, TokenLoss

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A row's distance to its nearest twin, over its median distance to all rows. That of <|im_end|> is 0.016 in
# SmolLM2-135M and 0.15 in SmolLM2-135M-Instruct; words have 0.4 or more.
ALIKE = 0.07
ROWS_AT_ONCE = 4096


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, ids: list[int]) -> list[int]:
    """Those of `ids` whose row in the head is about the same as another's, the mean of all, or zero."""
    if not ids:
        return []
    weight = model.get_output_embeddings().weight
    rows, blocks = weight[ids].float(), weight.split(ROWS_AT_ONCE)
    distances = torch.cat([torch.cdist(rows, block.float()) for block in blocks], 1).cpu()
    usual = distances.median(1).values
    distances[range(len(ids)), ids] = torch.inf
    mean = torch.stack([block.float().sum(0) for block in blocks]).sum(0) / len(weight)
    to_blank = torch.minimum((rows - mean).norm(dim=1), rows.norm(dim=1)).cpu()
    nearest = torch.minimum(distances.amin(1), to_blank)
    return [i for i, is_alike in zip(ids, (nearest < ALIKE * usual).tolist(), strict=True) if is_alike]


def saved_tokens(names: Iterable[str]) -> list[int]:
    """The tokens that have rows among a checkpoint's weights, whose names end in their ids."""
    return sorted(int(name.rpartition(".")[2]) for name in names if name.startswith("token_rows.head."))


class TokenRows(nn.Module):
    """Each row is a parameter [D] of its own, so it gets neither weight decay nor Muon."""

    ids: Tensor  # [K]

    def __init__(self, model: PreTrainedModel, ids: list[int]) -> None:
        super().__init__()
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        self.tokens, self.tied = ids, head.weight is embedding.weight
        self.register_buffer("ids", torch.tensor(ids, device=head.weight.device), persistent=False)
        has_lora = hasattr(embedding, "base_layer")  # which trains all of its rows already
        self.head = _rows_of(head, ids)
        self.embedding = _rows_of(embedding, [] if self.tied or has_lora else ids)
        if self.tied or self.embedding:
            embedding.register_forward_hook(self._link_embedding)

    def _stacked(self, rows: nn.ParameterDict) -> Tensor:
        """[K, D]"""
        return torch.stack([rows[str(i)] for i in self.tokens])

    def _layers(self, model: PreTrainedModel) -> list[tuple[Any, nn.ParameterDict]]:
        """Each frozen weight's layer, with the rows that are trained of it."""
        if self.tied:
            return [(model.get_input_embeddings(), self.head)]
        both = [(model.get_input_embeddings(), self.embedding), (model.get_output_embeddings(), self.head)]
        return [(layer, rows) for layer, rows in both if rows]

    @torch.no_grad()
    def write_into(self, model: PreTrainedModel) -> None:
        """Call it before the model runs or is saved, since a step changes only the rows."""
        for layer, rows in self._layers(model):
            layer.weight.index_copy_(0, self.ids, self._stacked(rows).to(layer.weight.dtype))

    def _link_embedding(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Adds a zero to the embeddings [..., D], through which their gradient reaches the rows."""
        if not torch.is_grad_enabled():
            return output
        rows = self._stacked(self.head if self.tied else self.embedding).to(output.dtype)
        is_token = (inputs[0][..., None] == self.ids).to(output.dtype)
        zero = is_token @ (rows - rows.detach()) * getattr(layer, "embed_scale", 1.0)
        return output + zero.to(output.dtype)

    def watching(self, loss: TokenLoss, gradients: list[Tensor]) -> TokenLoss:
        """The same loss, which appends each chunk's gradient for these tokens' logits [n, K] to `gradients`."""

        def watched(logits: Tensor, rows: slice, gradient: bool) -> tuple[Tensor, Tensor | None]:
            metrics, grad = loss(logits, rows, gradient)
            if grad is not None:
                gradients.append(grad.index_select(1, self.ids))
            return metrics, grad

        return watched

    def link_head(self, hidden: Tensor, head: Head, gradient: Tensor) -> Tensor:
        """A zero to add to the loss, through which `gradient` [N, K] reaches the rows. `hidden` is [N, D]."""
        bias = None if head.bias is None else head.bias[self.ids].float()
        with torch.autocast(hidden.device.type, enabled=False):
            logits = F.linear(hidden.detach().float(), self._stacked(self.head).float(), bias) * head.scale
        if head.softcap:
            logits = torch.tanh(logits / head.softcap) * head.softcap
        linear = (logits * gradient).sum()
        return linear - linear.detach()

    def add_to_adapter(self, model: PreTrainedModel, folder: Path) -> None:
        """Adds the rows to a saved LoRA as peft's trainable tokens, so that `PeftModel` loads both."""
        names = {module: name for name, module in model.named_modules()}
        weights_file, config_file = folder / "adapter_model.safetensors", folder / "adapter_config.json"
        tensors, indices = load_file(weights_file, backend="pread"), {}
        for layer, rows in self._layers(model):
            indices[names[layer]] = self.tokens
            key = f"base_model.model.{names[layer]}.token_adapter.trainable_tokens_delta"
            tensors[key] = self._stacked(rows).detach()
        save_file(tensors, weights_file, {"format": "pt"})
        config = storage.read_json(config_file) | {"trainable_token_indices": indices}
        config_file.write_bytes(storage.json_bytes(config))


def _rows_of(layer: Any, ids: list[int]) -> nn.ParameterDict:
    return nn.ParameterDict({str(i): nn.Parameter(layer.weight[i].detach().float().clone()) for i in ids})
