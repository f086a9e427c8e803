"""A shard: one safetensors file of token ids and their targets. It never changes, so caches can share it.

It holds only what the teacher determines. An example's text, split and loss weights are in the cache's view.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor

from stillhouse.corpus.examples import Example
from stillhouse.corpus.keys import KEY, key_of, without_repeated_end
from stillhouse.errors import UserError
from stillhouse.migrations import first_caches, records
from stillhouse.models.kernels.packing import first_tokens
from stillhouse.targets.codec import CODECS, SHARED_PARTS, Read

Targets = dict[str, Tensor]  # one example's, by name: [rows, D] if per token, or [D] if per example
HEAD = "head.safetensors"
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, EOFError, SafetensorError)  # of garbage
DTYPES = {
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


def write_shard(path: Path, examples: list[Example], targets: list[Targets], storage: str) -> list[float]:
    """Writes the file. Returns the sum of the rows' relative storage errors, and the number of rows."""
    ids = [without_repeated_end(example.ids) for example in examples]
    rows = [len(found.get("y", ())) for found in targets]
    keys = bytearray(b"".join(map(key_of, examples)))
    tensors = {
        "keys": torch.frombuffer(keys, dtype=torch.uint8).view(len(examples), -1),
        "ids": torch.cat(ids).int(),
        # Where each example starts in `ids`, and in the targets that are per token.
        "bounds": torch.tensor([[0, 0], *zip(map(len, ids), rows, strict=True)]).cumsum(0),
    }
    described, errors = {}, []
    for name, first in targets[0].items():
        if first.ndim == 2:
            described[name] = {"per": "token", "codec": storage}
            y, is_first = torch.cat([found[name] for found in targets]), first_tokens(list(filter(None, rows)))
        else:
            described[name] = {"per": "example", "codec": "bf16"}
            y, is_first = torch.stack([found[name] for found in targets]), torch.zeros(len(targets), dtype=torch.bool)
        parts, error = _encode(y, is_first, described[name]["codec"])
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        errors.append(error)
    path.write_bytes(save(tensors, {"targets": json.dumps(described)}))
    return [float(torch.cat(errors).sum()), sum(map(len, errors))]


def _encode(y: Tensor, is_first: Tensor, codec: str) -> tuple[dict[str, Tensor], Tensor]:
    """The tensors that store y, and each row's relative error."""
    parts = CODECS[codec].encode(y, is_first)
    stored = CODECS[codec].decode(lambda part, rows: parts[part][rows], slice(None))
    return parts, (stored.float() - y.float()).norm(dim=1) / y.float().norm(dim=1).clamp(min=1e-12)


class Stored(NamedTuple):
    """Where a tensor lies in the file."""

    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class Shard:
    """Reads rows straight from the file.

    safetensors would either memory-map it, which keeps every page ever read in memory, or read whole tensors.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            header_size = min(int.from_bytes(file.read(8), "little"), path.stat().st_size)
            header = records.shard_header(json.loads(file.read(header_size)))
        metadata = header.pop("__metadata__")
        self.tensors = {
            name: Stored(8 + header_size + entry["data_offsets"][0], DTYPES[entry["dtype"]], tuple(entry["shape"]))
            for name, entry in header.items()
        }
        self.targets = json.loads(metadata["targets"])

    def __len__(self) -> int:
        return self.tensors["bounds"].shape[0] - 1

    @contextmanager
    def _opened(self) -> Iterator[Read]:
        with self.path.open("rb") as file:
            yield partial(self._read, file)

    def _read(self, file: BufferedReader, name: str, rows: slice) -> Tensor:
        start, dtype, (count, *shape) = self.tensors[name]
        wanted = range(count)[rows]
        tensor = torch.empty(len(wanted), *shape, dtype=dtype)
        file.seek(start + wanted.start * math.prod(shape) * dtype.itemsize)
        if tensor.numel() and file.readinto(tensor.view(torch.uint8).numpy().data) != tensor.nbytes:
            raise UserError(f"{self.path} was cut short while in use; run the same command again")
        return tensor

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        with self._opened() as read:
            return read(name, rows)

    def example(self, row: int, with_targets: bool = True) -> tuple[Tensor, Targets]:
        """An example's ids, less any repeats of the last one, and its targets."""
        with self._opened() as read:
            starts, stops = read("bounds", slice(row, row + 2)).tolist()
            ids = read("ids", slice(starts[0], stops[0])).long()
            targets = {}
            for name, kind in self.targets.items() if with_targets else ():
                if kind["per"] == "token":
                    targets[name] = self._decode(read, name, slice(starts[1], stops[1]))
                else:
                    targets[name] = self._decode(read, name, slice(row, row + 1))[0]
        return ids, targets

    def _decode(self, read: Read, name: str, rows: slice) -> Tensor:
        codec = self.targets[name]["codec"]
        if codec not in CODECS:
            raise UserError(f"{self.path} is stored as {codec}, which we cannot read; upgrade stillhouse")
        return CODECS[codec].decode(lambda part, some: read(f"{name}.{part}", some), rows)

    def keys(self) -> np.ndarray:
        if "keys" in self.tensors:
            return self.read("keys").numpy().view(KEY)[:, 0]
        labelled = first_caches.Labels(self)
        return np.array([key_of(labelled.example(row, with_targets=False)) for row in range(len(self))], KEY)

    def with_only(self, rows: np.ndarray) -> bytes:
        """The content of a shard that has only these rows. Their stored values stay as they are, bit for bit."""
        bounds = self.read("bounds").long()
        sizes = bounds.diff(dim=0)
        is_kept = torch.zeros(len(self), dtype=torch.bool).index_fill(0, torch.from_numpy(rows), True)
        kept = {"example": is_kept, "token": is_kept.repeat_interleave(sizes[:, 1])}
        tensors = {
            "keys": torch.from_numpy(self.keys()[rows].view(np.uint8)).view(len(rows), -1),
            "ids": self.read("ids")[is_kept.repeat_interleave(sizes[:, 0])],
            "bounds": torch.cat([bounds[:1], sizes[is_kept].cumsum(0)]),
        }
        for name in self.tensors:
            target, _, part = name.partition(".")
            if part:
                tensor = self.read(name)
                tensors[name] = tensor if part in SHARED_PARTS else tensor[kept[self.targets[target]["per"]]]
        return save(tensors, {"targets": json.dumps(self.targets)})
