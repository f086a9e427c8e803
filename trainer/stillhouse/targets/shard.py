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
    """Writes the file. Returns the sum of the tokens' relative storage errors, and the number of tokens."""
    y, rows = torch.cat(targets), [len(target) for target in targets]
    is_first = first_tokens(rows)
    tensors = codec.encode(y, is_first, kind)
    stored = codec.decode(lambda name, part: tensors[name][part], slice(None))
    labels = json.dumps([[example.text, example.kind, example.masked, example.source] for example in examples])
    weights = [example.weights for example in examples if example.weights is not None]
    totals = [float(w.sum(dtype=torch.float64)) for w in weights] or rows
    lengths = [[len(example.ids), count] for example, count in zip(examples, rows, strict=True)]
    tensors |= statistics.summarise(stored, is_first) | {
        "ids": torch.cat([example.ids for example in examples]).int(),
        "bounds": torch.tensor([[0, 0], *lengths]).cumsum(0),  # where each example starts in `ids` and in `y`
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

    safetensors would either memory-map it, which keeps every page ever read in memory, or read whole tensors.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            self._header = json.loads(file.read(header_size))
            self._start = file.tell()

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        entry = self._header[name]
        count, *shape = entry["shape"]
        begin, end = entry["data_offsets"]
        wanted = range(count)[rows]
        tensor = torch.empty(len(wanted), *shape, dtype=DTYPES[entry["dtype"]])
        with self.path.open("rb") as file:
            file.seek(self._start + begin + (end - begin) * wanted.start // max(count, 1))
            if file.readinto(tensor.view(torch.uint8).numpy().data) != tensor.nbytes:
                raise UserError(f"{self.path} was cut short while in use; run the same command again")
        return tensor

    @cached_property
    def _labels(self) -> list[str]:
        """Each example's labels, kept as JSON until needed, since one string is smaller than a list of four objects."""
        return list(map(json.dumps, json.loads(self.read("labels").numpy().tobytes())))

    def __getitem__(self, position: int) -> Example:
        starts, stops = self.read("bounds", slice(position, position + 2)).tolist()
        tokens, rows = slice(starts[0], stops[0]), slice(starts[1], stops[1])
        text, kind, masked, source = json.loads(self._labels[position])
        weights = self.read("weights", tokens) if "weights" in self._header else None
        y = codec.decode(self.read, rows)
        return Example(self.read("ids", tokens).long(), source, weights, text, kind, masked, y)

    def summary(self) -> dict[str, Tensor]:
        return {name: self.read(name) for name in ("norms", "sums")}
