"""Peak tensor memory: CUDA's own count on a GPU, and a trace on a CPU."""

import gc
from collections import Counter

import torch
from torch.utils._pytree import tree_map_only

from tracing import TensorPeak

aten = torch.ops.aten
PRODUCTS = {
    aten.mm,
    aten.addmm,
    aten.addmm_,
    aten.bmm,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
}


class WithoutProducts(TensorPeak):
    """Matrix products return zeros of their shape.

    That takes the same memory, and spares a CPU hours of 16-bit sums.
    """

    def __init__(self, *present):
        super().__init__(*present)
        self.devices = Counter()  # how many products each was given

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.overloadpacket not in PRODUCTS and not operation.name().startswith("bitsandbytes::gemm"):
            return super().__torch_dispatch__(operation, types, arguments, keywords)
        if operation._schema.is_mutable:
            return keywords["out"].zero_() if keywords and "out" in keywords else arguments[0]
        on_meta, named = tree_map_only(
            torch.Tensor,
            lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"),
            (arguments, keywords or {}),
        )
        self.devices[device := arguments[0].device] += 1
        result = tree_map_only(
            torch.Tensor,
            lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).zero_(),
            operation(*on_meta, **named),
        )
        self.note((arguments, result))
        return result


def existing_tensors():
    gc.collect()
    return [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)]


class Peak:
    """`start`, run some steps, `read`."""

    def start(self):
        self.tracer = None if torch.cuda.is_available() else WithoutProducts(*existing_tensors()).__enter__()

    def read(self):
        if not self.tracer:
            return torch.cuda.max_memory_allocated()
        self.tracer.__exit__(None, None, None)
        return self.tracer.peak
