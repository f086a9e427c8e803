"""The peak of live tensor memory, on a CPU too."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorPeak(TorchDispatchMode):
    """Counts each storage from the first operation that reads or makes it, until it is freed."""

    def __init__(self, *present):
        super().__init__()
        self.live, self.now, self.peak = {}, 0, 0
        self.note(present)

    def note(self, values):
        for tensor in tree_leaves(values):
            if (
                isinstance(tensor, torch.Tensor)
                and not tensor.is_meta
                and id(storage := tensor.untyped_storage()) not in self.live
            ):
                self.live[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)

    def _free(self, key):
        self.now -= self.live.pop(key)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        self.note((arguments, result))
        return result
