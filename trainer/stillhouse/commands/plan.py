"""`plan`: the memory and disk that each stage will need, without loading any weights."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from stillhouse import console
from stillhouse.commands.swap import describe_swap
from stillhouse.corpus.examples import Corpus
from stillhouse.corpus.text.windows import holds_token_files
from stillhouse.engine import host_limits, launch_config, machine
from stillhouse.engine.backends.costs import OPTIMIZER_BYTES
from stillhouse.engine.precision import DTYPES, native_precision
from stillhouse.engine.process import USABLE
from stillhouse.engine.ranks import Ranks
from stillhouse.files import storage
from stillhouse.models import footprint, frozen, locate, tower
from stillhouse.models.streaming import COPIES_ON_THE_HOST
from stillhouse.recipe.model import Pretrained
from stillhouse.recipe.roles import TEXT
from stillhouse.recipe.schema import HEAD_INPUT, Recipe
from stillhouse.stages import answers
from stillhouse.stages.first_model import first_reader, fit_max_len, open_tokenizer
from stillhouse.stages.order import find_cached
from stillhouse.stages.prepared import Prepared
from stillhouse.stages.tokens import prepare_tokens
from stillhouse.targets import job, planning, room, sampling
from stillhouse.targets.description import Description
from stillhouse.targets.pipeline.parts import teacher_model
from stillhouse.targets.teacher import wanted_of
from stillhouse.tasks import lookup, student
from stillhouse.tasks.base import StageCost, Task
from stillhouse.tasks.inputs import Inputs
from stillhouse.training import memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PROCESS = 0.7 * 2**30  # Python and the libraries, per rank
CUDA_CONTEXT = 0.4 * 2**30
ANSWER_BYTES = 16  # on disk for each token: the prompts, the answers and the chats
ACTIVATIONS = 16  # that a teacher holds for each token, in units of its width


@dataclass(frozen=True)
class Facts:
    """What the estimates need to know of the data."""

    recipe: Recipe  # with the keys that the data decides
    tokens: int
    longest: int
    vocabulary: int
    corpus: Corpus | None  # None for a stream
    teacher_width: int = 0
    prepared: Prepared | None = None  # None for a stream


def plan(recipe: Recipe, card: int | None) -> None:
    student.require_model(recipe)
    launch_config.check_deepspeed(recipe)
    ranks = Ranks()
    launch = launch_config.Launch.of(ranks)
    imagined = bool(card) and ranks.device.type != "cuda"
    precision = launch_config.launch_precision(recipe) or ("fp16" if imagined else native_precision(ranks.device))
    free = card - CUDA_CONTEXT if card else memory.capacity(recipe, ranks.device)
    device = memory.RTX_2060 if imagined else memory.Device.of(ranks.device, precision)

    facts = _facts(recipe.updated({"train.precision": precision}))
    targets = facts.prepared.known_of_targets() if facts.prepared else {"width": facts.teacher_width}
    task = lookup.task_class(recipe.task)(
        facts.recipe,
        Inputs(facts.prepared and facts.prepared.tokenizer, None, facts.vocabulary, targets),
        torch.device("cpu"),
    )
    if facts.prepared:
        describe_swap(facts.prepared)
    estimate = memory.Estimate(task, task.recipe, launch, device, facts.corpus)
    micro_batch, checkpointing = estimate.choose(free, facts.longest)
    peak = estimate.peak(max(micro_batch, facts.longest), checkpointing)
    stages = _stages(task, facts, estimate, peak, free)

    assumed = imagined and not recipe.given("train.precision")
    console.say()
    machine.describe()
    machine.describe_launch(ranks, launch, f"{precision}, as on an RTX 2060" if assumed else precision)
    console.table(
        ["stage", "peak per device", "host memory", "disk"],
        [[stage.name, *map(console.size, (stage.device, PROCESS + stage.host, stage.disk))] for stage in stages],
    )
    console.say(
        f"\n{estimate.model.trained:,} trained parameters; "
        f"train.micro_batch_tokens={micro_batch} train.gradient_checkpointing={str(checkpointing).lower()}"
    )
    if peak <= USABLE * free:
        console.say(f"It fits: {console.size(peak)} of the {console.size(free)} that tensors can have.", "green")
    else:
        console.say(
            f"It does not fit: {console.size(peak)}, and tensors can have {console.size(USABLE * free)}. "
            f"Try one of these:{estimate.remedy()}",
            "red",
        )
    _warn_of_the_host(stages, Path(recipe.cache_dir))


def _stages(task: Task, facts: Facts, estimate: memory.Estimate, peak: float, free: float) -> list[StageCost]:
    """Their host memory leaves out one process's Python and libraries."""
    recipe, model, ranks = facts.recipe, estimate.model, estimate.launch.ranks
    stages = [StageCost("tokens", 0, 0, facts.tokens * (2 if recipe.data_kind == TEXT else 8))]
    if recipe.answers and not (facts.prepared or recipe.teacher.is_served):
        stages.insert(0, _answers_stage(recipe, facts, free))
    if recipe.distils and not (facts.prepared and facts.prepared.cache):
        stages.append(_teacher_stage(recipe, facts, free))
    with_target = job.share_with_target(facts.corpus) if recipe.teacher.pipeline else 1
    stages += task.stage_costs(int(facts.tokens * with_target), model)
    loaded = 4 * model.trained + model.frozen_bytes
    exported = 4 * (model.trained + model.frozen)  # in fp32
    checkpoints = (
        recipe.checkpoint.keep + 4
    )  # with the best, the two that a longer run needs, and the one being written
    saved = checkpoints * model.trained * (4 + OPTIMIZER_BYTES[recipe.optim.name])
    return [
        *stages,
        StageCost("training", peak, loaded * ranks + PROCESS * (ranks - 1) + estimate.costs.host, saved),
        StageCost("export", 0, exported + estimate.costs.host, exported),
    ]


def _warn_of_the_host(stages: list[StageCost], cache_dir: Path) -> None:
    host, disk = PROCESS + max(stage.host for stage in stages), sum(stage.disk for stage in stages)
    if host > host_limits.measure().total:
        console.warn(
            f"this machine has less than the {console.size(host)} of host memory; train a LoRA, or a smaller model"
        )
    if disk > storage.free_bytes(cache_dir):
        console.warn(
            f"the disk has less than {console.size(disk)} free; "
            "lower data.limit or checkpoint.keep, or set teacher.storage=int8"
        )


def _facts(recipe: Recipe) -> Facts:
    data = recipe.data
    if found := find_cached(recipe):
        return _of_prepared(found)
    if recipe.data_kind == TEXT and data.train_tokens and not holds_token_files(data):  # a stream takes hours to read
        recipe = fit_max_len(recipe)
        vocabulary = recipe.model.bpe_size or len(open_tokenizer(recipe, first_reader(recipe))[0])
        width = Description.of_model(recipe).width if recipe.distils else 0
        return Facts(recipe, data.train_tokens + (data.val_tokens or 0), recipe.data.max_len, vocabulary, None, width)
    if recipe.answers and not (answering := answers.AnswerJob(recipe)).is_finished():
        return _before_answers(answering)
    return _of_prepared(Prepared.from_tokens(prepare_tokens(recipe)))


def _of_prepared(found: Prepared) -> Facts:
    corpus = found.corpus
    return Facts(found.recipe, corpus.all_tokens, corpus.longest, found.vocabulary, corpus, found.teacher_width, found)


def _before_answers(answering: answers.AnswerJob) -> Facts:
    """As if every answer reached the limit."""
    recipe, prompts, reader = answering.recipe, answering.prompts, first_reader(answering.recipe)
    sizes = [prompts.size(row) + prompts.room(row) for row in prompts.rows] * answering.settings.n
    console.say(f"{len(prompts.rows):,} prompts have yet to be answered, so this plan takes each answer at its longest")
    width = Description.of_model(recipe).width if recipe.distils else 0
    return Facts(recipe, sum(sizes), max(sizes), len(open_tokenizer(recipe, reader)[0]), None, width)


def _answers_stage(recipe: Recipe, facts: Facts, free: float) -> StageCost:
    assert recipe.answers
    spec, settings = recipe.answerer, recipe.answers
    precision = recipe.train.precision if settings.precision == "auto" else settings.precision
    model, parts = wanted_of(locate.fetch_model(spec, weights=False), spec, precision, [HEAD_INPUT]).skeleton()
    weights = _weight_bytes(model, parts, spec)
    resident = weights if spec.quantize else min(weights, room.WEIGHTS_SHARE * free)
    text, itemsize = model.config.get_text_config(), DTYPES[precision].itemsize
    key_share = (getattr(text, "num_key_value_heads", None) or 1) / getattr(text, "num_attention_heads", 1)
    key_width = text.hidden_size * (key_share if hasattr(text, "num_key_value_heads") else 1)
    keys_and_values = 2 * tower.depth(text) * key_width * itemsize * facts.longest * settings.batch_size
    peak = min(resident + keys_and_values, max(free, resident))  # a batch that does not fit is halved
    passing = frozen.largest(model, parts.used) if resident < weights else 0
    return StageCost("answers", peak, COPIES_ON_THE_HOST * passing, facts.tokens * ANSWER_BYTES)


def _weight_bytes(model: PreTrainedModel, parts: frozen.Parts, spec: Pretrained) -> float:
    return footprint.weight_bytes(model, spec.quantize) if spec.quantize else frozen.bytes_of(model, parts.used)


def _teacher_stage(recipe: Recipe, facts: Facts, free: float) -> StageCost:
    spec, logits = teacher_model(recipe.teacher), recipe.needs_teachers_head
    precision = recipe.train.precision if spec.precision == "auto" else spec.precision
    found = facts.prepared and facts.prepared.pipeline
    layers, pooled = (found.reading["layers"], found.reading["pooled"]) if found else (recipe.teacher_layers, None)
    model, parts = wanted_of(locate.fetch_model(spec, weights=False), spec, precision, layers, pooled).skeleton()
    weights, most = _weight_bytes(model, parts, spec), room.most_weights(free, spec.max_memory)
    is_streamed = weights > most and not spec.quantize
    batch = room.batch_tokens(spec.batch_tokens, is_streamed)
    width = model.config.get_text_config().hidden_size
    activations = max(batch, facts.longest) * width * DTYPES[precision].itemsize * (ACTIVATIONS + len(layers))
    if spec.storage == "sampled":  # the draws come after the forward pass
        activations = max(activations, sampling.drawing_bytes(facts.vocabulary))
    peak, passing = weights + activations, 0
    if is_streamed:
        room.say_streamed(weights, most)
        passing = frozen.largest(model, parts.used)
        # The weights that stay on the device fill whatever room the batches leave.
        peak = min(USABLE * free, min(weights, spec.max_memory or weights) + passing + activations)

    head = 2 * model.get_output_embeddings().weight.numel() if logits else 0
    disk = {
        kind: facts.tokens * job.bytes_per_token(facts.corpus, facts.teacher_width, kind) + head * (kind != "sampled")
        for kind in ("bf16", "int8", "sampled")
        if logits or kind != "sampled"
    }
    sizes = ", ".join(f"{console.size(size)} as {kind}" for kind, size in disk.items())
    console.say(f"By teacher.storage, the targets take {sizes}")
    shard = 4 * planning.SHARD_TOKENS * facts.teacher_width * 4
    return StageCost("teacher's targets", peak, shard + COPIES_ON_THE_HOST * passing, disk[spec.storage])
