"""What we say of a model that our GGUF would not be faithful to."""

from stillhouse.errors import UserError


def cannot_write(reason: str) -> UserError:
    return UserError(
        f"cannot write this model as a GGUF: {reason}. "
        "llama.cpp's converter, convert_hf_to_gguf.py, knows more models; try it on the run's model folder"
    )
