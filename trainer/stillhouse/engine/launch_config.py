"""Reconciling the user's accelerate and DeepSpeed configs with the recipe."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse import console
from stillhouse.engine.ranks import Ranks
from stillhouse.errors import UserError
from stillhouse.files import bundled, storage
from stillhouse.recipe.schema import Recipe, flatten

BUCKET = 20_000_000  # values; DeepSpeed's default of 500 million takes gigabytes
# What DeepSpeed's keys mean in the recipe. A stated value must agree; "auto" takes the recipe's.
COUNTERPARTS = {
    "gradient_clipping": "optim.clip",
    "optimizer.params.lr": "optim.lr",
    "optimizer.params.betas": "optim.betas",
    "optimizer.params.eps": "optim.eps",
    "optimizer.params.weight_decay": "optim.weight_decay",
    "scheduler.params.warmup_max_lr": "optim.lr",
    "scheduler.params.warmup_num_steps": "optim.warmup_steps",
    "scheduler.params.total_num_steps": "train.steps",
}
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@dataclass(frozen=True)
class Launch:
    ranks: int
    zero: bool
    offload: bool
    bucket: int = BUCKET  # the most gradient values that ZeRO reduces at once

    @classmethod
    def of(cls, ranks: Ranks) -> "Launch":
        return cls(ranks.size, ranks.deepspeed, offloads_optimizer(), _bucket())

    @property
    def autocasts(self) -> bool:
        """Whether trained weights stay in fp32 on the device. If not, the module is cast to the training precision."""
        return not self.zero

    @property
    def back_end(self) -> str:
        if self.zero:
            return "ZeRO-2 with offload" if self.offload else "ZeRO-2"
        return "DDP" if self.ranks > 1 else "one process"


def _users_config() -> tuple[str, dict[str, Any]]:
    """Where the DeepSpeed settings come from, and what they are."""
    env = os.environ.get
    if env("ACCELERATE_USE_DEEPSPEED", "").lower() != "true":
        return "", {}
    if (name := env("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")) != "none":
        path = next((path for path in (Path(name).expanduser(), bundled.ROOT / name) if path.is_file()), None)
        if not path:
            raise UserError(
                f"{name}, the accelerate config's deepspeed_config_file, does not exist (looked from {Path.cwd()})"
            )
        return name, storage.read_json(path)
    zero = {"stage": int(env("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2"))}
    offloads = {
        f"offload_{part}": {"device": env(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE", "none")}
        for part in ("optimizer", "param")
    }
    numbers = {
        key: env(f"ACCELERATE_{key.upper()}", "auto") for key in ("gradient_clipping", "gradient_accumulation_steps")
    }
    stated = {key: float(value) for key, value in numbers.items() if value not in ("auto", "none")}
    return "the accelerate config's deepspeed_config", {"zero_optimization": zero | offloads} | stated


def offloads_optimizer() -> bool:
    zero = _users_config()[1].get("zero_optimization", {})
    return (zero.get("offload_optimizer") or {}).get("device", "none") != "none" or bool(zero.get("cpu_offload"))


def _bucket() -> int:
    return int(_without_auto(_users_config()[1]).get("zero_optimization", {}).get("reduce_bucket_size", BUCKET))


def launch_precision(recipe: Recipe) -> str | None:
    """The precision that the launch configuration states, if it does. One that contradicts the recipe is refused."""
    origin, config = _users_config()
    stated = {
        name: f"{name}.enabled in {origin}" for name in ("fp16", "bf16") if config.get(name, {}).get("enabled") is True
    }
    if (mixed := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) != "no":
        stated[mixed] = "mixed_precision in the accelerate config"
    if "fp8" in stated:
        raise UserError("the accelerate config asks for fp8, which we do not support; remove its mixed_precision")
    if (precision := recipe.train.precision) != "auto":
        if config.get(precision, {}).get("enabled") is False:
            raise UserError(
                f'train.precision is {precision}, but {origin} has {precision}.enabled: false; set that to "auto"'
            )
        stated[precision] = "train.precision in the recipe"
    if len(stated) > 1:
        raise UserError(" but ".join(f"{place} says {name}" for name, place in stated.items()) + "; remove one of them")
    return next(iter(stated), None)


def check_deepspeed(recipe: Recipe) -> None:
    """Refuses what we cannot honour, and says what we override."""
    origin, config = _users_config()
    if not origin:
        return
    theirs, ours = flatten(config), recipe.flat()
    if (stage := theirs.get("zero_optimization.stage", 0)) not in (2, "auto"):
        raise UserError(
            f"{origin} asks for ZeRO-{stage}, and we support ZeRO-2; set stage 2, or launch without DeepSpeed"
        )
    if theirs.get("zero_optimization.offload_optimizer.device") == "nvme":
        raise UserError(f"{origin} offloads to NVMe, which needs ZeRO-3; set the device to cpu")
    if recipe.optim.name != "adamw":
        raise UserError(
            f"optim.name: {recipe.optim.name} needs whole tensors, and ZeRO-2 flattens and splits them; "
            "use adamw, or launch without DeepSpeed"
        )
    if recipe.model.quantize:
        raise UserError(
            "model.quantize does not work under DeepSpeed, which recasts every weight; "
            "launch with single_gpu or multi_gpu"
        )
    if (kind := theirs.get("optimizer.type", "adamw")).lower() not in ("adam", "adamw"):
        raise UserError(
            f"{origin} has optimizer.type {kind}, but the recipe has optim.name: adamw; remove the optimizer block"
        )
    for key, counterpart in COUNTERPARTS.items():
        if theirs.get(key, "auto") not in ("auto", ours[counterpart] or 0):
            raise UserError(
                f"{origin} has {key} = {theirs[key]}, but the recipe has {counterpart} = {ours[counterpart]}; "
                'make them agree, or set the first to "auto"'
            )

    for key in BATCH_KEYS:
        if theirs.get(key, 1) not in ("auto", 1):
            console.say(f"note: {key} in {origin} is not used; train.batch_tokens sets the size of a step")
    if "scheduler" in config:
        console.say(
            f"note: the scheduler in {origin} is replaced by the recipe's optim.schedule ({recipe.optim.schedule})"
        )
    if {theirs.get("fp16.loss_scale", 0), theirs.get("fp16.initial_scale_power", 16)} - {0, 16, "auto"}:
        console.say(f"note: the loss scale in {origin} is not used; it is dynamic, and starts at train.loss_scale")
    if theirs.get("zero_optimization.round_robin_gradients"):
        console.say(f"note: round_robin_gradients in {origin} is turned off; it would mix up the gradient statistics")


def deepspeed_config(recipe: Recipe, trained: int) -> dict[str, Any]:
    """What DeepSpeed gets, for `trained` parameters.

    Accumulation, clipping, the loss scale, the optimizer and the schedule are ours.
    """
    config = {
        key: value
        for key, value in _without_auto(_users_config()[1]).items()
        if key not in ("optimizer", "scheduler", *BATCH_KEYS)
    }
    zero = {key: value for key, value in config.get("zero_optimization", {}).items() if key != "offload_param"}
    # DeepSpeed allocates the whole bucket, however few gradients there are.
    bucket = min(_bucket(), trained)
    ours = {"stage": 2, "round_robin_gradients": False, "reduce_bucket_size": bucket}
    return config | {
        "zero_optimization": {"allgather_bucket_size": BUCKET} | zero | ours,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": recipe.train.precision == "fp16", "loss_scale": 1},
        "bf16": {"enabled": recipe.train.precision == "bf16"},
        # Otherwise Accelerate swaps in DeepSpeedCPUAdam, which needs a compiler and does not resume exactly.
        "zero_force_ds_cpu_optimizer": False,
    }


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != "auto"
    }
