"""A causal language model as a body, which gives hidden states, and a head that we apply ourselves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from stillhouse.errors import UserError
from stillhouse.models.isolation import obstacle_to_packing, probe_documents
from stillhouse.models.kernels import attention, packing
from stillhouse.models.kernels.collated import moved, select, unless_identity
from stillhouse.models.kernels.head import Head
from stillhouse.models.kernels.packing import Pack

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    # Runs a model on documents, packed or not, and gives every token's states in one row: [N, D].
    StatesOf = Callable[[PreTrainedModel, list[Tensor], bool], Tensor]


class _AtTheHead(Exception):
    pass


def head_inputs(model: PreTrainedModel, **inputs: Tensor | Pack) -> Tensor:
    """The hidden states that enter the output head, [B, L, D]. The pass ends there, so the head need not be loaded."""
    seen = []

    def intercept(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        seen.append(args[0])
        raise _AtTheHead

    with model.get_output_embeddings().register_forward_pre_hook(intercept), suppress(_AtTheHead):
        model(**inputs, use_cache=False)
    return seen[0]


def hidden_states(
    model: PreTrainedModel, documents: list[Tensor], packed: bool, device: torch.device | None = None
) -> Tensor:
    """The head's input at every token of the documents, in one row: [N, D]."""
    device = device or model.device
    arguments, places = packing.packed(documents, device.type != "cpu") if packed else packing.padded(documents)
    states = head_inputs(model, **moved(arguments, device)).flatten(0, 1)
    return select(states, moved(unless_identity(places, len(states)), states.device))


def head_of(model: PreTrainedModel) -> Head:
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return Head(layer.weight, layer.bias, scale, getattr(config, "final_logit_softcapping", None))


def _agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    error = (found.float() - expected.float()).norm() / expected.float().norm()
    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    return not error > tolerance  # NaN passes here, so that the training guard can report it with its cause


def check_head(model: PreTrainedModel, head: Head) -> None:
    """Raises unless applying `head` to the model's hidden states reproduces the model's own logits."""
    require_same_logits(model, head, *states_and_logits(model, head.weight.device))


@torch.no_grad()
def states_and_logits(model: PreTrainedModel, device: torch.device) -> tuple[Tensor, Tensor]:
    """For a test document: what enters the model's head, and the logits that the model makes of it."""
    ids = probe_documents(model.config)[0][None].to(device)
    return head_inputs(model, input_ids=ids)[0], model(input_ids=ids, use_cache=False).logits[0]


@torch.no_grad()
def require_same_logits(model: PreTrainedModel, head: Head, states: Tensor, logits: Tensor) -> None:
    is_linear = type(model.get_output_embeddings()) is nn.Linear
    if not is_linear or not _agree(head.logits(states), logits, head.weight.dtype):
        raise UserError(
            f"the logits of {type(model).__name__} are more than a linear head with a bias, scale and soft cap, "
            "which is all that we reproduce; if model.lora.targets names the head, remove it"
        )


def check_causal(model: PreTrainedModel) -> None:
    """Raises if the first token's output depends on later tokens. Such a model would learn to copy its targets."""
    with _embeddings_as_leaf(model) as leaves:
        first = hidden_states(model, probe_documents(model.config)[:1], packed=False)[0]
    (gradient,) = torch.autograd.grad(first.float().sin().mean(), leaves[0])
    size = gradient[0].nan_to_num(0, 0, 0).abs().amax(1)
    if size[1:].max() > 1e-4 * size[0]:  # a recurrent layer that works in chunks leaves rounding errors
        raise UserError(f"{type(model).__name__} lets a token read those after it, so it is no causal language model")


def enable_packing(model: PreTrainedModel, row_tokens: int = 0, states_of: StatesOf = hidden_states) -> str | None:
    """Switches the model to per-document attention if that provably isolates documents. Otherwise returns why not.

    A packed row will have up to `row_tokens` tokens.
    """
    attention.install()
    documents = probe_documents(model.config)

    @torch.no_grad()
    def run_packed(rows: list[list[Tensor]]) -> list[list[Tensor]]:
        with attention.using_attention(model, attention.NAME):
            return [list(states_of(model, row, True).split(list(map(len, row)))) for row in rows]

    if obstacle := obstacle_to_packing(
        model.config, run_packed, row_tokens, lambda: _gradient_crosses(model, documents, states_of)
    ):
        return obstacle
    with torch.no_grad():
        alone = torch.cat([states_of(model, [ids], False) for ids in documents])
    together = torch.cat(run_packed([documents])[0])
    if not _agree(together, alone, model.get_input_embeddings().weight.dtype):
        return "packing changes its outputs"
    model.set_attn_implementation(attention.NAME)
    return None


def _gradient_crosses(model: PreTrainedModel, documents: list[Tensor], states_of: StatesOf) -> bool:
    """If the gradient of the later documents with respect to the first is exactly zero, they do not read it."""
    first = len(documents[0])
    with attention.using_attention(model, attention.NAME), _embeddings_as_leaf(model) as leaves:
        later = states_of(model, documents, True)[first:].float()
        (gradient,) = torch.autograd.grad(later.sin().mean(), leaves[0])
    return bool(gradient.flatten(0, 1)[:first].nan_to_num().any())


@contextmanager
def _embeddings_as_leaf(model: PreTrainedModel) -> Iterator[list[Tensor]]:
    """Collects each forward pass's input embeddings as an autograd leaf, to take gradients with respect to them."""
    leaves = []

    def cut(_: nn.Module, __: tuple[Tensor, ...], output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    with model.get_input_embeddings().register_forward_hook(cut):
        yield leaves
