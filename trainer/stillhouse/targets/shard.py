"""One safetensors file of examples with their targets."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from stillhouse import storage
from stillhouse.corpus.examples import Example
from stillhouse.models.adapter import first_positions
from stillhouse.targets import codec, statistics


def write_shard(path: Path, examples: list[Example], targets: list[Tensor], sizes: list[int], kind: str) -> list[float]:
    """Returns the sum of the tokens' relative storage errors, and the number of tokens."""
    y, rows = torch.cat(targets), [len(target) for target in targets]
    is_first = torch.zeros(len(y), dtype=torch.bool).index_fill_(0, first_positions(rows), True)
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
    with storage.atomic(path) as draft:
        draft.write_bytes(save(tensors))
    errors = (stored.float() - y.float()).norm(dim=1) / y.float().norm(dim=1).clamp(min=1e-12)
    return [float(errors.sum()), len(y)]


class Shard:
    def __init__(self, path: Path) -> None:
        self.file = safe_open(path, "pt")
        self._has_weights = "weights" in self.file.keys()  # noqa: SIM118 (not a mapping)
        self._bounds = self.file.get_tensor("bounds").tolist()
        self._labels = json.loads(self.file.get_tensor("labels").numpy().tobytes())

    def _read(self, name: str, rows: slice) -> Tensor:
        return self.file.get_slice(name)[rows]

    def __getitem__(self, position: int) -> Example:
        tokens, rows = map(slice, self._bounds[position], self._bounds[position + 1])
        text, kind, masked, source = self._labels[position]
        weights = self._read("weights", tokens) if self._has_weights else None
        return Example(
            self._read("ids", tokens).long(), source, weights, text, kind, masked, codec.decode(self._read, rows)
        )

    def summary(self) -> dict[str, Tensor]:
        return {name: self.file.get_tensor(name) for name in ("norms", "sums")}
