"""The type that a pipeline's denoiser is stored in. It is the only one that the denoiser is known to bear."""

from collections import Counter
from contextlib import suppress
from functools import cache
from math import prod
from pathlib import Path

from safetensors import safe_open

from stillhouse.files import storage
from stillhouse.models import hub
from stillhouse.targets.pipeline.parts import INDEX

DENOISERS = ("transformer", "unet", "prior")
WEIGHTS = "diffusion_pytorch_model"
PRECISIONS = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}


def stored_precision(name: str, revision: str | None) -> str | None:
    """That of most of its weights, or None if they cannot be seen. Only a header is read, also from the hub."""
    if not (root := hub.on_disk(name, revision)):
        return None
    for part in DENOISERS:
        # Where there is a variant such as .fp16 too, `from_pretrained` takes the file without one.
        files = sorted((root / part).glob(f"{WEIGHTS}*.safetensors"), key=lambda file: (file.name.count("."), file))
        if files:
            return _commonest(_count_on_disk(files[0]))
    if root == Path(name) or not (root / INDEX).is_file():
        return None
    part = next((part for part in DENOISERS if part in storage.read_json(root / INDEX)), DENOISERS[0])
    return _commonest(_count_on_the_hub(name, root.name, part))


def _commonest(counts: Counter[str]) -> str | None:
    return PRECISIONS.get(counts.most_common(1)[0][0]) if counts else None


def _count_on_disk(file: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    with safe_open(file, "pt") as opened:
        for tensor in map(opened.get_slice, opened.keys()):
            counts[tensor.get_dtype()] += prod(tensor.get_shape())
    return counts


@cache
def _count_on_the_hub(name: str, commit: str, part: str) -> Counter[str]:
    from huggingface_hub import HfApi, hf_hub_download

    file = f"{WEIGHTS}.safetensors"
    with suppress(Exception):  # only sharded weights have an index
        index = hf_hub_download(name, f"{part}/{file}.index.json", revision=commit)
        file = min(storage.read_json(Path(index))["weight_map"].values())
    with suppress(Exception):  # there may be no network, and the HTTP client raises its own exception types
        header = HfApi().parse_safetensors_file_metadata(name, f"{part}/{file}", revision=commit)
        return Counter(header.parameter_count)
    return Counter()
