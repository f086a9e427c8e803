"""The K-quants. The `gguf` package cannot pack them, so llama.cpp's own program does."""

import shutil
import subprocess
from pathlib import Path

from stillhouse import console
from stillhouse.errors import Failure, UserError

PROGRAM = "llama-quantize"


def require_program(kind: str) -> str:
    if found := shutil.which(PROGRAM):
        return found
    raise UserError(
        f"--gguf {kind} needs llama.cpp's {PROGRAM}, which is not on the PATH; "
        "install llama.cpp, or choose f16, q8_0 or q4_0"
    )


def quantize(f16: Path, path: Path, kind: str) -> None:
    console.say(f"Quantizing with {PROGRAM}")
    command = [require_program(kind), str(f16.resolve()), str(path.resolve()), kind.upper()]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode:
        last_lines = result.stdout.decode(errors="replace").strip().splitlines()[-3:]
        raise Failure("\n".join([f"{PROGRAM} failed with status {result.returncode}:", *last_lines]))
