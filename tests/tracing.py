"""The peak of live tensor memory and the number of operations, on a CPU too."""

import weakref
from collections import Counter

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


class Operations(TorchDispatchMode):
    """Counts the operations that launch work on a device, by name, and the times that the host waits for a GPU."""

    FREE = ("empty", "new_empty", "resize_", "set_", "_unsafe_view", "record_stream", "_record_function")
    READ_BACK = (
        "_local_scalar_dense",
        "equal",
        "nonzero",
        "masked_select",
        "bincount",
        "_unique2",
    )  # a value or a size

    def __init__(self, device):
        super().__init__()
        self.device, self.counts, self.waits = device, Counter(), 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        name = operation.overloadpacket.__name__
        inputs, outputs = (
            {x.device.type for x in tree_leaves(side) if torch.is_tensor(x)} for side in (arguments, result)
        )
        if self.device in inputs | outputs and not operation.is_view and not name.startswith(self.FREE):
            self.counts[name] += 1
            is_read = "cuda" in inputs and (name in self.READ_BACK or "cpu" in outputs)
            self.waits += is_read or ("cuda" in outputs and blocks(name, arguments, keywords or {}))
        return result


def blocks(name, arguments, keywords):
    """Whether an operation whose result is on a GPU makes the host wait: a blocking upload does, and so does a mask."""
    if name == "_to_copy":
        return arguments[0].is_cpu and not keywords.get("non_blocking")
    if name == "copy_":
        return arguments[1].is_cpu and not any(arguments[2:])
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in arguments[1])
    return False
