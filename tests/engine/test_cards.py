"""A card that torch cannot use stops the job. Here nvidia-smi and torch are told what they find."""

import subprocess
import warnings
from unittest.mock import Mock

import pytest
import torch

from harness import refusal, run, summary
from stillhouse.engine import cards, drivers
from stillhouse.errors import Failure

TOO_OLD = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12020)."
NO_KERNELS = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def machine(monkeypatch):
    def with_two_cards(driver, capability, error, torch_cuda="13.0"):
        def nvidia_smi(command, **_):
            answer = capability if command[1].endswith("compute_cap") else f"Some Card, {driver}"
            return subprocess.CompletedProcess(command, 0, f"{answer}\n" * 2)

        monkeypatch.setattr(drivers, "subprocess", Mock(subprocess, run=nvidia_smi))
        for name in ("ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)

        def is_available():
            if error == TOO_OLD:
                warnings.warn(error, stacklevel=1)
            return error == NO_KERNELS

        def ones(*shape, real=torch.ones, **options):
            if str(options.get("device")).startswith("cuda"):
                raise RuntimeError(error)
            return real(*shape, **options)

        monkeypatch.setattr(torch, "__version__", "2.13.0")
        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    return with_two_cards


@pytest.mark.parametrize(
    ("found", "advice"),
    [
        (
            ("535.183.01", "7.5", TOO_OLD),
            "install torch==2.13.0+cu126 --index-url https://download.pytorch.org/whl/cu126",
        ),
        (("580.65", "6.1", NO_KERNELS), "install torch==2.13.0+cu126"),
        (("580.65", "8.6", "Torch not compiled with CUDA enabled", None), "install torch==2.13.0+cu130"),
        (("570.86", "12.0", TOO_OLD), "Update the NVIDIA driver to 580 or later."),
        (("470.256", "[N/A]", TOO_OLD), "Update the NVIDIA driver to 525 or later, then run"),
        (("470.256", "3.7", TOO_OLD), "No build of this torch has kernels"),
    ],
)
def test_the_job_stops_with_the_cause_and_what_suits_the_driver(world, machine, found, advice):
    machine(*found)
    message = refusal(world.sft)
    assert found[2] in message
    assert advice in message
    assert "--config cpu" in message
    assert cards.default_config() == "single_gpu"


@pytest.mark.parametrize(("name", "value"), [("ACCELERATE_USE_CPU", "true"), ("CUDA_VISIBLE_DEVICES", "")])
def test_asking_for_the_cpu_still_trains(world, machine, monkeypatch, name, value):
    machine("535.183.01", "7.5", TOO_OLD)
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    run(world.sft)
    assert summary("run")["finished"]


def test_the_doctor_fails_with_the_cause(machine):
    machine("535.183.01", "7.5", TOO_OLD)
    with pytest.raises(Failure, match="driver on your system is too old") as caught:
        run("doctor")
    assert caught.value.status == 1
