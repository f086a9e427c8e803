"""A checkpoint's weights and optimizer state, in a form that does not depend on the ranks or the back end.

Each rank writes the flat pieces that it updates, under `SLOT/PARAMETER@START`, and reads whichever ranges it needs.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from stillhouse.engine.backends.plain import Backend
from stillhouse.errors import UserError

WEIGHT, BUFFER, WHOLE = "weight", "buffer", "whole"


def _buffers(module: nn.Module) -> dict[str, Tensor]:
    persistent = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in persistent}


def save_tensors(backend: Backend, folder: Path) -> None:
    if not (backend.sharded or backend.ranks.main):
        return
    tensors, numbers = {}, {}
    for piece in backend.pieces:
        name = backend.names[piece.index]
        tensors[f"{WEIGHT}/{name}@{piece.start}"] = piece.master
        for key, value in backend.optimizer_state(piece).items():
            if not torch.is_tensor(value):
                numbers[f"{WHOLE}/{name}@{key}"] = value
            elif value.shape == piece.master.shape:
                tensors[f"{key}/{name}@{piece.start}"] = value
            else:
                tensors[f"{WHOLE}/{name}@{key}"] = value.clone()  # pieces share these, which safetensors refuses
    if backend.ranks.main:
        tensors |= {f"{BUFFER}/{name}@0": buffer.clone().view(-1) for name, buffer in _buffers(backend.module).items()}
    save_file(tensors, folder / f"tensors_{backend.ranks.rank}.safetensors", {"numbers": json.dumps(numbers)})


@contextmanager
def open_tensors(folder: Path) -> Iterator["SavedTensors"]:
    """The files are mapped only inside the block, since NFS cannot delete a folder with a mapped file."""
    with ExitStack() as stack:
        paths = sorted(folder.glob("tensors_*.safetensors"))
        saved = SavedTensors(folder, [stack.enter_context(safe_open(path, "pt")) for path in paths])
        stack.callback(saved.ranges.clear)  # each slice holds on to its file
        yield saved


class SavedTensors:
    def __init__(self, folder: Path, files: list[Any]) -> None:
        self.folder = folder
        self.ranges: dict[str, dict[str, list[tuple[int, Any]]]] = defaultdict(lambda: defaultdict(list))
        self.whole: dict[str, dict[str, Any]] = defaultdict(dict)
        for file in files:
            numbers = json.loads(file.metadata()["numbers"])
            for key in (*file.keys(), *numbers):
                slot, _, rest = key.partition("/")
                name, _, place = rest.rpartition("@")
                if slot == WHOLE:
                    self.whole[name][place] = numbers[key] if key in numbers else file.get_tensor(key).clone()
                else:
                    self.ranges[name][slot].append((int(place), file.get_slice(key)))

    def check(self, name: str, slot: str, size: int) -> None:
        if (saved := sum(part.get_shape()[0] for _, part in self.ranges[name].get(slot, []))) != size:
            raise UserError(
                f"{self.folder} is of another model: it has {saved:,} values of {name}, which needs {size:,}"
            )

    def read(self, name: str, slot: str, start: int, size: int) -> Tensor:
        parts = []
        for offset, part in sorted(self.ranges[name][slot], key=lambda pair: pair[0]):
            low, high = max(start - offset, 0), min(start + size - offset, part.get_shape()[0])
            if low < high:
                parts.append(part[low:high])
        return torch.cat(parts)

    @torch.no_grad()
    def _fill(self, slot: str, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.check(name, slot, tensor.numel())
            tensor.copy_(self.read(name, slot, 0, tensor.numel()).view_as(tensor))

    def load_weights(self, module: nn.Module) -> None:
        """Into a module that no back end holds. One with optional weights is first told which the checkpoint has."""
        if expect_weights := getattr(module, "expect_weights", None):
            expect_weights(list(self.ranges))
        self._fill(WEIGHT, {name: p for name, p in module.named_parameters() if p.requires_grad})
        self._fill(BUFFER, _buffers(module))

    def load_optimizer(self, backend: Backend) -> None:
        for piece in backend.pieces:
            name = backend.names[piece.index]
            slots = self.ranges[name].keys() - {WEIGHT}
            by_weight = {slot: self.read(name, slot, piece.start, len(piece.master)) for slot in sorted(slots)}
            backend.load_optimizer_state(piece, by_weight, self.whole[name])
