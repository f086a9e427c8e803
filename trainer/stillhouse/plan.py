"""`plan`: the memory and disk that each stage will need, without loading any weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from stillhouse import console, machine, memory, storage
from stillhouse.corpus.examples import Corpus
from stillhouse.corpus.windows import holds_token_files
from stillhouse.engine import launch_config
from stillhouse.engine.precision import DTYPES, native_precision
from stillhouse.engine.ranks import Ranks
from stillhouse.models import footprint, tower
from stillhouse.models.adapter import student_layers
from stillhouse.recipe import Recipe
from stillhouse.targets import teacher, writer
from stillhouse.targets.identity import reading
from stillhouse.tasks import student, teaching, tokens
from stillhouse.tasks.base import require_model

PROCESS = 0.7 * 2**30  # Python and the libraries, per rank
CUDA_CONTEXT = 0.4 * 2**30


@dataclass
class Stage:
    name: str
    device: float
    host: float
    disk: float


@dataclass
class Facts:
    """What the estimates need to know of the data."""

    tokens: int
    longest: int
    config: Any
    corpus: Corpus | None  # None for a stream
    teacher_width: int = 0
    target_bytes: float = 0  # still to be written
    cached: bool = False


def plan(recipe: Recipe, card: int | None) -> None:
    require_model(recipe)
    launch_config.check_deepspeed(recipe)
    ranks = Ranks()
    imagined = bool(card) and ranks.device.type != "cuda"
    precision = launch_config.launch_precision(recipe) or ("fp16" if imagined else native_precision(ranks.device))
    recipe.set("train.precision", precision)
    room = card - CUDA_CONTEXT if card else memory.capacity(recipe, ranks.device)
    facts = _facts(recipe)
    launch = launch_config.Launch.of(ranks)
    device = memory.RTX_2060 if imagined else memory.Device.of(ranks.device, precision)
    estimate = memory.Estimate(recipe, facts.config, facts.teacher_width, launch, device, facts.corpus)
    micro_batch, checkpointing = estimate.choose(room, facts.longest)
    peak = estimate.peak(max(micro_batch, facts.longest), checkpointing)

    stages = [Stage("tokens", 0, PROCESS, facts.tokens * (2 if reading(recipe) == "text" else 8))]
    if recipe.teacher.name and not facts.cached:
        stages.append(_teacher_stage(recipe, facts, room))
    if not recipe.trains_student and recipe.adapter.cache_features:
        layers = student_layers(recipe.adapter, facts.config)
        features = facts.tokens * 2 * len(layers) * estimate.model.width
        stages.append(Stage("student's features", estimate.model.frozen_bytes * 1.2, PROCESS, features))
    loaded = 4 * estimate.model.trained + estimate.model.frozen_bytes
    whole = 4 * (estimate.model.trained + estimate.model.frozen)  # an export is in fp32
    saved = estimate.model.trained * (4 + memory.OPTIMIZER_BYTES[recipe.optim.name]) * (recipe.checkpoint.keep + 3)
    stages += [
        Stage("training", peak, (PROCESS + loaded) * ranks.size + estimate.host, saved),
        Stage("export", 0, PROCESS + whole + estimate.host, whole),
    ]

    assumed = imagined and not recipe.given("train.precision")
    console.say()
    machine.describe()
    machine.describe_launch(ranks, launch, f"{precision}, as on an RTX 2060" if assumed else precision)
    console.table(
        ["stage", "peak per device", "host memory", "disk"],
        [[s.name, *map(console.size, (s.device, s.host, s.disk))] for s in stages],
    )
    console.say(
        f"\n{estimate.model.trained:,} trained parameters; "
        f"train.micro_batch_tokens={micro_batch} train.gradient_checkpointing={str(checkpointing).lower()}"
    )
    if peak <= memory.USABLE * room:
        console.say(f"It fits: {console.size(peak)} of the {console.size(room)} that tensors can have.", "green")
    else:
        console.say(
            f"It does not fit: {console.size(peak)}, and tensors can have {console.size(memory.USABLE * room)}. "
            f"Try one of these:{estimate.remedy()}",
            "red",
        )
    if (host := max(stage.host for stage in stages)) > psutil.virtual_memory().total:
        console.warn(
            f"this machine has less than the {console.size(host)} of host memory; train a LoRA, or a smaller model"
        )
    if (disk := sum(stage.disk for stage in stages)) > storage.free_bytes(Path(recipe.cache_dir)):
        console.warn(
            f"the disk has less than {console.size(disk)} free; "
            "lower data.limit or checkpoint.keep, or set teacher.storage=int8"
        )


def _facts(recipe: Recipe) -> Facts:
    data = recipe.data
    if recipe.distils and (teaching.finished_cache(recipe) or not (recipe.teacher.name and data.sources)):
        cache = teaching.open_targets(recipe, torch.device("cpu"))
        meta = cache.meta
        vocabulary = (meta["teacher"]["config"] or {}).get("vocab_size", meta["largest_id"] + 1)
        config = student.student_config(recipe, None, vocabulary)
        return Facts(meta["tokens"], meta["longest"], config, cache.corpus(), meta["width"], cached=True)
    corpus = None
    if reading(recipe) == "text" and data.train_tokens and not holds_token_files(data):  # a stream takes hours to read
        tokens.fit_max_len(recipe)
        count, longest = data.train_tokens + (data.val_tokens or 0), data.max_len
        vocabulary = recipe.model.bpe_size or len(tokens.open_tokenizer(recipe, tokens.first_reader(recipe))[0])
    else:
        prepared = tokens.prepare_tokens(recipe)
        corpus = prepared.corpus
        count, longest = corpus.all_tokens, corpus.longest
        vocabulary = len(prepared.tokenizer) if prepared.tokenizer else corpus.largest_id + 1
    facts = Facts(count, longest, student.student_config(recipe, None, vocabulary), corpus)
    if recipe.distils:
        facts.teacher_width = teaching.teacher_width(recipe, tokens.config_of(recipe.teacher))
        per_token = writer.bytes_per_token(corpus, facts.teacher_width, recipe.teacher.storage)
        facts.target_bytes = count * per_token
    return facts


def _teacher_stage(recipe: Recipe, facts: Facts, room: float) -> Stage:
    spec, config = recipe.teacher, tokens.config_of(recipe.teacher)
    dtype = DTYPES[recipe.train.precision if spec.precision == "auto" else spec.precision]
    logits = recipe.task == "distill_logits"
    model = footprint.skeleton(config, dtype, logits, spec.trust_remote_code).requires_grad_(False)
    weights = footprint.weight_bytes(model, spec.quantize)
    resident = weights if spec.quantize else min(weights, spec.max_memory or teacher.WEIGHTS_SHARE * room)
    if resident < weights:
        console.say(
            f"The teacher's {console.size(weights)} do not fit, so its layers will be streamed through the device"
        )
    batch = spec.batch_tokens or (
        teacher.OFFLOADED_BATCH_TOKENS if resident < weights else teacher.RESIDENT_BATCH_TOKENS
    )
    layers = 0 if spec.layers == [-1] else tower.depth(config)  # asking for one inner layer keeps them all
    activations = max(batch, facts.longest) * config.get_text_config().hidden_size * dtype.itemsize * (16 + layers)
    shard = 4 * writer.SHARD_TOKENS * facts.teacher_width * 4
    head = 2 * model.get_output_embeddings().weight.numel() if logits else 0
    return Stage(
        "teacher's targets", resident + activations, PROCESS + shard + weights - resident, facts.target_bytes + head
    )
