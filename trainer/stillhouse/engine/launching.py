"""Whether this installation can launch under DeepSpeed."""

from importlib.util import find_spec

from stillhouse.errors import UserError


def has_deepspeed() -> bool:
    return bool(find_spec("deepspeed"))


def require_deepspeed() -> None:
    if not has_deepspeed():
        raise UserError(
            "this launch config needs DeepSpeed, which is not installed and does not run on Windows. "
            "Run Stillhouse under WSL; or leave the config out, and train a LoRA with model.lora.rank=16"
        )
