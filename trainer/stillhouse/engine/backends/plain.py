"""The back end that runs a step. This one serves a single process and DDP; zero.py adapts it to ZeRO-2."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.optim import Optimizer

from stillhouse.engine.precision import DTYPES, LossScale, autocast
from stillhouse.engine.ranks import Ranks
from stillhouse.engine.verdict import Verdict
from stillhouse.recipe.schema import Recipe


@dataclass
class Piece:
    """The part of one trainable parameter that this rank updates."""

    index: int  # into Backend.parameters
    start: int  # in the flattened parameter
    master: Tensor  # flat fp32 view of the weights


class Backend:
    """Trainable weights stay in fp32, and 16-bit precision means autocast, so gradients accumulate in fp32 too."""

    sharded = False

    def __init__(self, module: nn.Module, optimizers: list[Optimizer], recipe: Recipe, ranks: Ranks) -> None:
        self.module, self.optimizers, self.ranks = module, optimizers, ranks
        self.dtype = DTYPES[recipe.train.precision]
        self.loss_scale = LossScale(recipe.train.precision, recipe.train.loss_scale)
        trainable = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        self.names, self.parameters = list(trainable), list(trainable.values())
        self._prepare(recipe)

    def _prepare(self, recipe: Recipe) -> None:
        # Looking for unused parameters also stops DDP from reordering its buckets after the first step,
        # which would change the order of sums on three or more ranks, and so break an exact resume.
        ddp = DistributedDataParallelKwargs(
            find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
        )
        self.accelerator = Accelerator(cpu=self.ranks.cpu, mixed_precision="no", kwargs_handlers=[ddp])
        self.wrapped = self.accelerator.prepare_model(self.module)
        self.pieces = [Piece(i, 0, parameter.data.view(-1)) for i, parameter in enumerate(self.parameters)]
        # tensors.py saves the trainable weights itself, in a form that every back end reads.
        self.accelerator.register_save_state_pre_hook(lambda models, weights, folder: weights.clear())

    def computing(self) -> AbstractContextManager[object]:
        return autocast(self.ranks.device, self.dtype)

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        """Surrounds one micro-batch's forward and backward pass."""
        return nullcontext() if last else self.accelerator.no_sync(self.wrapped)

    def forward(self, *inputs: Any) -> Any:
        with self.computing():
            return self.wrapped(*inputs)

    def backward(self, loss: Tensor, scale: float) -> None:
        (loss * scale).backward()

    def gradients(self) -> list[Tensor]:
        """For each piece, the step's reduced gradient, flat and still times the loss scale."""
        for parameter in self.parameters:
            if parameter.grad is None:  # as under ZeRO, an unused parameter gets a zero gradient
                parameter.grad = torch.zeros_like(parameter)
        return [parameter.grad.view(-1) for parameter in self.parameters if parameter.grad is not None]

    def step(self, lr: float, verdict: Verdict) -> None:
        """Updates the weights as the verdict says, and drops the gradient."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]
        self._update(verdict)

    def _update(self, verdict: Verdict) -> None:
        for optimizer in self.optimizers:
            if optimizer.defaults.get("fused"):  # it takes these from the device, as it would from a GradScaler
                vars(optimizer).update(grad_scale=verdict.divisor, found_inf=verdict.skip)
                optimizer.step()
            elif not verdict.on_host.skip:
                gradients = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
                torch._foreach_div_(gradients, verdict.on_host.divisor)
                optimizer.step()
        self.discard_gradients()

    def count_non_finite(self) -> int:
        """Of the weights, over all ranks."""
        masters = [piece.master for piece in self.pieces]
        finite = torch.stack(torch._foreach_norm(masters, 1)).isfinite().tolist() if masters else []
        suspects = [master for master, sound in zip(masters, finite, strict=True) if not sound]
        return sum(self.ranks.gather(sum(int((~master.isfinite()).sum()) for master in suspects)))

    def discard_gradients(self) -> None:
        self.module.zero_grad(set_to_none=True)

    def abandon_step(self) -> None:
        """Clears up after a pass that raised half-way. Only a lone rank can: others would be left in a collective."""
        self.discard_gradients()

    def close(self) -> None:
        """Lets go of the module, so that the process can train or evaluate another."""
        self.accelerator.free_memory()

    def optimizer_state(self, piece: Piece) -> dict[str, Any]:
        """The optimizer's state of a piece: tensors with one value per weight, flat, and anything else whole."""
        parameter = self.parameters[piece.index]
        state = self._optimizer_of(parameter).state.get(parameter, {})
        return {
            key: value.view(-1) if torch.is_tensor(value) and value.shape == parameter.shape else value
            for key, value in state.items()
        }

    def load_optimizer_state(self, piece: Piece, by_weight: dict[str, Tensor], whole: dict[str, Any]) -> None:
        parameter = self.parameters[piece.index]
        state = {key: value.view_as(parameter) for key, value in by_weight.items()} | whole
        moved = {key: value.to(parameter.device) if torch.is_tensor(value) else value for key, value in state.items()}
        self._optimizer_of(parameter).state[parameter] = moved

    def _optimizer_of(self, parameter: Tensor) -> Optimizer:
        return next(
            o for o in self.optimizers if any(parameter is p for group in o.param_groups for p in group["params"])
        )
