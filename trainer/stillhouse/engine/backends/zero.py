"""DeepSpeed ZeRO-2, with or without optimizer offload. Every private name of its that we use is in this file."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState
from deepspeed.accelerator import get_accelerator
from torch import Tensor
from torch.optim import Optimizer

from stillhouse.engine.backends.plain import Backend, Piece
from stillhouse.engine.launch_config import BUCKET, deepspeed_config
from stillhouse.engine.verdict import Verdict
from stillhouse.recipe.schema import Recipe


class ZeroBackend(Backend):
    """The module runs in the training precision, and each rank holds the fp32 masters of its partition."""

    sharded = True

    def _prepare(self, recipe: Recipe) -> None:
        exact = [parameter.data.cpu() for parameter in self.parameters]
        config = deepspeed_config(recipe, sum(parameter.numel() for parameter in self.parameters))
        _split_groups(self.optimizers[0])
        AcceleratorState._reset_state()  # or it would keep the config of an earlier run in this process
        # Accelerate refuses a config of ours while the launcher's is in the environment.
        with patch.dict(os.environ, {"ACCELERATE_CONFIG_DS_FIELDS": "", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "1"}):
            self.accelerator = Accelerator(mixed_precision="no", deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
        # DeepSpeed turns fp16 down on a CPU, where torch runs it well enough to test with.
        on_cpu = patch.object(get_accelerator(), "is_fp16_supported", lambda: True)
        with on_cpu if self.ranks.device.type == "cpu" else nullcontext():
            self.wrapped, _ = self.accelerator.prepare(self.module, self.optimizers[0])
        self.zero = self.wrapped.optimizer

        self._mappings = {i: p._hp_mapping for i, p in enumerate(self.parameters) if p._hp_mapping is not None}  # type: ignore[attr-defined]
        self.pieces = [
            Piece(i, mapping.lp_fragment_address.start, mapping.hp_fragment.data)
            for i, mapping in self._mappings.items()
        ]
        for piece in self.pieces:  # DeepSpeed made its masters from weights that it had already rounded
            piece.master.copy_(exact[piece.index].view(-1)[piece.start : piece.start + len(piece.master)])

        # Whether a step is skipped is the guard's decision, and tensors.py saves the pieces.
        self._skip = False
        self.zero.check_grad_overflow = True
        self.zero.check_overflow = lambda **_: setattr(self.zero, "overflow", self._skip)
        self.wrapped.save_checkpoint = lambda *_: None

    def computing(self) -> AbstractContextManager[object]:
        return nullcontext()

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        self.wrapped.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def backward(self, loss: Tensor, scale: float) -> None:
        self.zero.override_loss_scale(scale)
        self.wrapped.backward(loss, scale_wrt_gas=False)  # accelerator.backward would take the step as well

    def gradients(self) -> list[Tensor]:
        self.zero._wait_for_offload_copies()
        parameters: list[Any] = [self.parameters[piece.index] for piece in self.pieces]
        return [p._hp_mapping.get_lp_grad_fragment(p._index_in_param_group).view(-1) for p in parameters]

    def _update(self, verdict: Verdict) -> None:
        self._skip = verdict.on_host.skip
        if not self._skip:
            self.zero.override_loss_scale(verdict.on_host.divisor)  # it divides the gradient by this
        self.wrapped.step()

    def discard_gradients(self) -> None:
        self._skip = True  # zero_grad() alone would leave the partitions' gradients to the next step
        self.wrapped.step()

    def abandon_step(self) -> None:
        """Does what the end of a backward pass would have done, but for reducing."""
        zero = self.zero
        for bucket in zero.ipg_buckets.values():
            bucket.clear()
        zero.extra_large_param_to_reduce.clear()
        zero.params_already_reduced = [False] * len(zero.params_already_reduced)
        zero.all_grad_tensors.clear()
        zero._release_ipg_buffers()
        zero.exit_backward()
        self.wrapped.set_gradient_accumulation_boundary(True)  # or step() would do nothing
        self.discard_gradients()

    def _partition(self, piece: Piece) -> tuple[Tensor, dict[str, Any], slice]:
        mapping = self._mappings[piece.index]
        flat = self.zero.single_partition_of_fp32_groups[mapping.param_group_index]
        start = mapping.hp_fragment_address.start
        return flat, self.optimizers[0].state[flat], slice(start, start + len(piece.master))

    def optimizer_state(self, piece: Piece) -> dict[str, Any]:
        flat, state, rows = self._partition(piece)
        return {key: value[rows] if value.shape == flat.shape else value for key, value in state.items()}

    def load_optimizer_state(self, piece: Piece, by_weight: dict[str, Tensor], whole: dict[str, Any]) -> None:
        flat, state, rows = self._partition(piece)
        for key, value in by_weight.items():
            if key not in state:
                state[key] = torch.zeros_like(flat)
            state[key][rows] = value
        state.update({key: value.to(flat.device) for key, value in whole.items()})


def _split_groups(optimizer: Optimizer) -> None:
    """DeepSpeed copies each group on the device while it starts, so one large group would double the weights there.

    No group is left larger than a bucket or the largest parameter, for which training needs room anyway.
    """
    groups = optimizer.param_groups
    limit = max(BUCKET, *(parameter.numel() for group in groups for parameter in group["params"]))
    optimizer.param_groups = []
    for group in groups:
        room = 0
        for parameter in group["params"]:
            if parameter.numel() > room:
                optimizer.param_groups.append(group | {"params": []})
                room = limit
            optimizer.param_groups[-1]["params"].append(parameter)
            room -= parameter.numel()
