"""A safetensors file: a lone encoder or a whole checkpoint, in 16 bits, fp8 or ComfyUI's scaled fp8."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from stillhouse.models.one_file.contents import HEAD, Contents, Weight

FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
SCALED_FP8 = ("float8_e4m3fn", "float8_e5m2")
SCALES = ("scale_weight", "weight_scale")  # the older name, and the newer
# These stand beside a weight in ComfyUI's files. It scales inputs only to multiply in fp8, which we never do.
BESIDE_A_WEIGHT = (*SCALES, "scale_input", "input_scale", "comfy_quant")
ROWS_AT_ONCE = 4096


def contents(file: Path, landmarks: Sequence[str]) -> Contents:
    """`landmarks` are some of the teacher's weights. A model is found by any name that ends in one."""
    opened = _File(file)
    prefixes = {key.removesuffix(name) for key in opened.keys for name in landmarks if f".{key}".endswith(f".{name}")}
    return Contents(opened.describe(), {prefix: opened.model_under(prefix) for prefix in sorted(prefixes)})


class _File:
    def __init__(self, file: Path) -> None:
        self._opened = safe_open(file, "pt", backend="pread")
        self.keys = set(self._opened.keys())
        listed = (self._opened.metadata() or {}).get("_quantization_metadata", "{}")
        self._quantized_layers = json.loads(listed).get("layers", {})

    def describe(self) -> str:
        beginnings = Counter(".".join(key.split(".")[:2]) for key in sorted(self.keys))
        return f"weights whose names begin with {' or '.join(name for name, _ in beginnings.most_common(3))}"

    def model_under(self, prefix: str) -> dict[str, Weight]:
        keys = [key for key in self.keys if key.startswith(prefix) and not key.endswith(BESIDE_A_WEIGHT)]
        weights = {key.removeprefix(prefix): self._weight(key) for key in keys}
        heads = [key for key in self.keys if key.endswith(HEAD) and prefix.startswith(key.removesuffix(HEAD))]
        return weights | ({HEAD: self._weight(heads[0])} if heads else {})

    def _weight(self, key: str) -> Weight:
        layer, _, member = key.rpartition(".")
        scales = [f"{layer}.{name}" for name in SCALES if member == "weight" and f"{layer}.{name}" in self.keys]

        def read(dtype: torch.dtype) -> Tensor:
            weight = self._opened.get_tensor(key)
            return _scaled(weight, self._opened.get_tensor(scales[0]), dtype) if scales else weight

        unknown = self._unknown_quantization(layer, scales) if member == "weight" else None
        return Weight(self._shape(key), read, unknown)

    def _unknown_quantization(self, layer: str, scales: list[str]) -> str | None:
        named, stored_as = self._format_of(layer), self._opened.get_slice(f"{layer}.weight").get_dtype()
        if named and named not in SCALED_FP8:
            return named
        beside = {key.removeprefix(f"{layer}.") for key in self.keys if key.startswith(f"{layer}.")}
        if "weight_scale_inv" in beside or any(set(self._shape(scale)) - {1} for scale in scales):
            return "fp8 with several scales for each weight"
        is_narrow = stored_as.startswith("F8")
        if stored_as not in FLOATS or (is_narrow and beside - {"weight", "bias", *BESIDE_A_WEIGHT}):
            return f"{stored_as} ({', '.join(sorted(beside))})"
        return None

    def _format_of(self, layer: str) -> str | None:
        """ComfyUI names it in a tensor of JSON beside the weight, or in the file's metadata."""
        if f"{layer}.comfy_quant" in self.keys:
            return json.loads(self._opened.get_tensor(f"{layer}.comfy_quant").numpy().tobytes()).get("format")
        return self._quantized_layers.get(layer, {}).get("format")

    def _shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._opened.get_slice(key).get_shape())


def _scaled(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The product is in fp32, and an embedding may have a billion values, so it goes a part at a time."""
    scaled = torch.empty(weight.shape, dtype=dtype)
    for rows, place in zip(weight.split(ROWS_AT_ONCE), scaled.split(ROWS_AT_ONCE), strict=True):
        place.copy_(rows.float() * scale.float())
    return scaled
