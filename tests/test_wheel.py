import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from harness import finish, posix_only, start, summary
from stillhouse.corpus import bundled_prompts
from stillhouse.files import bundled


@posix_only
def test_the_wheel_works_outside_the_checkout():
    """The new environment borrows this one's dependencies, but not its link to the checkout."""
    venv.create("env")
    python, packages = Path("env/bin/python").absolute(), next(Path("env/lib").glob("*/site-packages"))
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path("dist").absolute()],
        cwd=bundled.ROOT,
        check=True,
    )
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "--python",
            python,
            "install",
            "-q",
            "--no-deps",
            "--no-index",
            *Path("dist").glob("*.whl"),
        ],
        check=True,
    )
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert "/env/" in subprocess.check_output(
        [python, "-c", "from stillhouse.files import bundled; print(bundled.DEMO.resolve(True))"], text=True
    )

    script = "from stillhouse.corpus import bundled_prompts; print(bundled_prompts.fingerprint())"
    assert subprocess.check_output([python, "-c", script], text=True).strip() == bundled_prompts.fingerprint()

    subprocess.run(["env/bin/stillhouse", "init", "mine"], check=True)
    config = Path("accelerate_configs/cpu_zero2_offload.yaml")
    output = finish(
        start(config, "-m", "stillhouse", "launch/recipes/pretrain.yaml", "train.steps=5", cwd="mine", python=python)
    )
    assert "on 2 x" in output
    assert "Warning" not in output
    assert summary("mine/runs/pretrain")["finished"]
