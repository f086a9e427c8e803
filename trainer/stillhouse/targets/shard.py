"""One safetensors file of examples with their targets."""

import json
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from stillhouse.corpus.examples import Example
from stillhouse.errors import UserError
from stillhouse.models.kernels.packing import first_tokens
from stillhouse.targets import codec, statistics

DTYPES = {
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}


def write_shard(path: Path, examples: list[Example], targets: list[Tensor], sizes: list[int], kind: str) -> list[float]:
    """Returns the sum of the tokens' relative storage errors, and the number of tokens."""
    y, rows = torch.cat(targets), [len(target) for target in targets]
    is_first = first_tokens(rows)
    tensors = codec.encode(y, is_first, kind)
    stored = codec.decode(lambda name, part: tensors[name][part], slice(None))
    labels = json.dumps([[example.text, example.kind, example.masked, example.source] for example in examples])
    weights = [example.weights for example in examples if example.weights is not None]
    totals = [float(w.sum(dtype=torch.float64)) for w in weights] or rows
    tensors |= statistics.summarise(stored, is_first) | {
        "ids": torch.cat([example.ids for example in examples]).int(),
        "bounds": torch.tensor([[0, 0], *([len(e.ids), n] for e, n in zip(examples, rows, strict=True))]).cumsum(0),
        "index": torch.tensor([sizes, totals], dtype=torch.float64),
        "labels": torch.frombuffer(bytearray(labels.encode()), dtype=torch.uint8),
    }
    if weights:
        tensors["weights"] = torch.cat(weights)
    path.write_bytes(save(tensors))
    errors = (stored.float() - y.float()).norm(dim=1) / y.float().norm(dim=1).clamp(min=1e-12)
    return [float(errors.sum()), len(y)]


class Shard:
    """Reads rows straight from the file.

    safetensors would either map it, which leaves every page that was ever read resident, or read whole tensors.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self._header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._start = file.tell()

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        entry = self._header[name]
        (count, *shape), (begin, end) = entry["shape"], entry["data_offsets"]
        wanted = range(count)[rows]
        tensor = torch.empty(len(wanted), *shape, dtype=DTYPES[entry["dtype"]])
        with self.path.open("rb") as file:
            file.seek(self._start + begin + (end - begin) * wanted.start // max(count, 1))
            if file.readinto(tensor.view(torch.uint8).numpy().data) != tensor.nbytes:
                raise UserError(f"{self.path} was cut short while in use; run the same command again")
        return tensor

    @cached_property
    def _labels(self) -> list[str]:
        """Each stays JSON until it is wanted, as one string is smaller than a list of four objects."""
        return list(map(json.dumps, json.loads(self.read("labels").numpy().tobytes())))

    def __getitem__(self, position: int) -> Example:
        tokens, rows = map(slice, *self.read("bounds", slice(position, position + 2)).tolist())
        text, kind, masked, source = json.loads(self._labels[position])
        weights = self.read("weights", tokens) if "weights" in self._header else None
        y = codec.decode(self.read, rows)
        return Example(self.read("ids", tokens).long(), source, weights, text, kind, masked, y)

    def summary(self) -> dict[str, Tensor]:
        return {name: self.read(name) for name in ("norms", "sums")}
