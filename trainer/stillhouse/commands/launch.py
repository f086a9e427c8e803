"""What run.sh and run.bat do once all is installed: `accelerate launch` with a config that suits the machine."""

import os
import subprocess
import sys
from pathlib import Path

from stillhouse import console
from stillhouse.commands.exits import ending_by_signal, reporting_failures
from stillhouse.engine.launching import require_deepspeed
from stillhouse.errors import UserError
from stillhouse.files import bundled

CONFIGS = bundled.ROOT / "accelerate_configs"


def main() -> None:
    """accelerate alone would exit with 130 after Ctrl-C, and a shell's loop stops only for the signal itself."""
    console.use_utf_8()
    with reporting_failures():
        name, arguments = _config_and_rest(sys.argv[1:])
        file = _config_file(name)
    if name == "cpu":  # accelerate would choose as many, and warn that it had
        from stillhouse.engine.ranks import default_threads

        os.environ["OMP_NUM_THREADS"] = str(default_threads())
    sys.argv[1:] = ["--quiet", "--config_file", str(file), "-m", "stillhouse", *arguments]
    with ending_by_signal():
        from accelerate.commands import launch

        launch.main()


def _config_and_rest(arguments: list[str]) -> tuple[str, list[str]]:
    match arguments:
        case ["--config", name, *rest]:
            return name, rest
        case ["--config"]:
            raise UserError("--config needs a name")
        case [first, *rest] if first.startswith("--config="):
            return first.removeprefix("--config="), rest
    # Another process tries the cards, since CUDA would keep some of their memory for this one.
    return subprocess.check_output([sys.executable, "-m", "stillhouse.engine.cards"], text=True).strip(), arguments


def _config_file(name: str) -> Path:
    file = Path(name) if Path(name).is_file() else CONFIGS / f"{name.removesuffix('.yaml')}.yaml"
    if not file.is_file():
        known = " ".join(sorted(config.stem for config in CONFIGS.glob("*.yaml")))
        raise UserError(f"no config named {name}; choose from: {known}")
    if b"DEEPSPEED" in file.read_bytes():
        require_deepspeed()
    return file


if __name__ == "__main__":
    main()
