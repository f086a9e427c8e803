"""The teacher's input embeddings, cut to their main directions, as a feature for the adapter."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from stillhouse import console
from stillhouse.errors import UserError
from stillhouse.files import storage
from stillhouse.models import fingerprints, loading, locate
from stillhouse.models.modeling_stillhouse import LAST
from stillhouse.recipe.schema import Recipe
from stillhouse.targets.pipeline.parts import teacher_model
from stillhouse.targets.teacher import wanted_of

FILE = "table.safetensors"
CHUNK = 8192


def token_table(recipe: Recipe, identity: dict[str, Any], width: int) -> Tensor:
    """[vocabulary, width]. `identity` is that of the teacher's cache."""
    weights, additions = identity.get("weights"), identity.get("additions")
    fingerprint = storage.fingerprint([weights, width, additions] if additions else [weights, width])
    folder = Path(recipe.cache_dir) / f"embeddings-{fingerprint}"

    def write(draft: Path) -> None:
        table = _main_directions(_teachers_embeddings(recipe, weights), width)
        save_file({"table": table.half()}, draft / FILE)

    storage.build_once(folder, write)
    return load_file(folder / FILE)["table"].float()


def _teachers_embeddings(recipe: Recipe, weights: str | None) -> Tensor:
    if not (weights and recipe.teacher.origin):
        raise UserError(
            "adapter.token_embeddings needs the teacher's weights, once; name the teacher, "
            "or copy its embeddings-… folder into cache_dir, or set adapter.token_embeddings=0"
        )
    console.say("Reading the teacher's token embeddings")
    spec = teacher_model(recipe.teacher).model_copy(update={"quantize": None})
    folder = locate.fetch_model(spec)
    fingerprints.require_weights(folder, weights, spec.weights_file)
    wanted = wanted_of(folder, spec, "bf16", [LAST])  # a weight that is not quantized comes as it is stored
    model, parts = wanted.skeleton()
    name, stored = f"{parts.embeddings[0]}.weight", wanted.stored(model, parts)
    loading.require_none_missing({name} - stored.keys(), model, spec)
    return stored[name]()


def _main_directions(embeddings: Tensor, width: int) -> Tensor:
    """The first principal components of the normalised rows. Zeros fill up a width beyond the teacher's."""

    def normalised(rows: Tensor) -> Tensor:
        return F.rms_norm(rows.float(), rows.shape[1:])

    chunks = embeddings.split(CHUNK)
    mean = torch.stack([normalised(rows).sum(0) for rows in chunks]).sum(0) / len(embeddings)
    covariance = torch.zeros(len(mean), len(mean))
    for rows in chunks:
        centred = normalised(rows) - mean
        covariance.addmm_(centred.T, centred)
    directions = torch.linalg.eigh(covariance).eigenvectors.flip(1)[:, :width]
    table = torch.cat([(normalised(rows) - mean) @ directions for rows in chunks])
    return F.pad(table, (0, width - table.shape[1]))
