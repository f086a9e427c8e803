"""Caching a frozen student's features, so that further runs pay only for the adapter."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from stillhouse import console
from stillhouse.corpus.examples import Corpus, Example
from stillhouse.engine.meters import release_memory
from stillhouse.engine.ranks import Ranks
from stillhouse.files import storage
from stillhouse.models import fingerprints, locate
from stillhouse.models.modeling_stillhouse import Bridge, Outputs, student_features
from stillhouse.recipe import schema
from stillhouse.targets.cache import TargetCache
from stillhouse.targets.job import CacheJob
from stillhouse.targets.meta import is_finished
from stillhouse.targets.reuse import Needed, same_targets, useful_shards
from stillhouse.targets.schema import FEATURES_KIND
from stillhouse.targets.shard import Targets
from stillhouse.targets.teacher import Teacher
from stillhouse.targets.writer import write_cache

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

DISK_SHARE = 0.5  # of what is free; the checkpoints need room too
BRIDGE_VERSION = 2  # raise it when the bridge picks other tokens, so that stored features are not reused


class Bridged(NamedTuple):
    bridge: Bridge
    outputs: Outputs


class Student(Teacher):
    """A frozen student is run as a teacher is. With another tokenizer, it reads the ids through a bridge."""

    def __init__(
        self,
        folder: Path,
        spec: schema.Teacher,
        precision: str,
        device: torch.device,
        weights: str | None,
        bridged: Bridged | None,
    ) -> None:
        super().__init__(folder, spec, precision, device, weights, spec.layers)
        self.bridged = bridged

    def can_pack(self, row_tokens: int) -> bool:
        return not self.bridged and super().can_pack(row_tokens)

    def states(self, model: PreTrainedModel, batch: list[Example], packed: bool, device: torch.device) -> Targets:
        if not self.bridged:
            return super().states(model, batch, packed, device)
        ids, masked = [example.ids for example in batch], [example.masked for example in batch]
        return {"y": torch.cat(student_features(model, self.layers, ids, masked, *self.bridged, device))}


def cache_features(
    recipe: schema.Recipe,
    corpus: Corpus,
    layers: list[int],
    config: PreTrainedConfig,
    ranks: Ranks,
    insist: bool,
    bridged: Bridged | None = None,
) -> TargetCache | None:
    """A cache like the teacher's, of the student's `layers` at each example's `positions`, in the corpus's order.

    Unless told to `insist`, it gives None where the disk has little room.
    """
    model, precision = locate.fetch_model(recipe.model), recipe.train.precision
    weights = fingerprints.of_weights(model)
    identity: dict[str, object] = {
        "task": FEATURES_KIND,
        "cache": corpus.fingerprint,
        "weights": weights,
        "teacher.layers": layers,
        "teacher.precision": precision,
    }
    if additions := fingerprints.of_additions(model, recipe.model):
        identity["additions"] = additions
    if bridged:
        identity["outputs"] = storage.fingerprint(
            [BRIDGE_VERSION, bridged.bridge.texts, bridged.bridge.context, asdict(bridged.outputs)]
        )
    folder = Path(recipe.cache_dir) / f"features-{storage.fingerprint(identity)}"
    spec = schema.Teacher(name=recipe.model.name, layers=layers, trust_remote_code=recipe.model.trust_remote_code)
    is_there = is_finished(folder)
    job = CacheJob(
        corpus,
        {"fingerprint": storage.fingerprint(identity), "identity": identity},
        lambda: Student(model, spec, precision, ranks.device, weights, bridged),
        [] if is_there else same_targets(sorted(folder.parent.glob("features-*")), identity),
        config.get_text_config().hidden_size * len(layers),
        "bf16",
        label="student",
    )
    needed, size = Needed(job.corpus), 0
    if not insist and not folder.exists():
        linked = (shard.path for shard in useful_shards(job.others, needed) if shard.is_whole)
        size = job.bytes_needed(needed.missing(linked))
    if not ranks.gather(not size or size < DISK_SHARE * storage.free_bytes(folder))[0]:
        console.say(f"The student runs in every step: its features would take {console.size(size)} of disk")
        return None
    if not is_there:
        write_cache(folder, job, needed)
        release_memory()
    return TargetCache(folder)
