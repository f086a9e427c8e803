"""Memory under a cgroup's limit, from files that are laid out as Linux shows them."""

from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from harness import run
from stillhouse.engine import host_limits

GIB = 2**30
MACHINE = (512 * GIB, 400 * GIB)
NO_V1_LIMIT = 2**63 - 4096


def v1(limit):
    rows = f"cache {9 * GIB}\nrss 0\nshmem {GIB}\ntotal_cache {9 * GIB}\ntotal_rss {2 * GIB}\ntotal_shmem {GIB}\n"
    return {"memory.limit_in_bytes": f"{limit}\n", "memory.stat": rows}


def v2(limit):
    return {"memory.max": f"{limit}\n", "memory.stat": f"anon {2 * GIB}\nfile {9 * GIB}\nshmem {GIB}\nanon_thp {GIB}\n"}


def live_in(monkeypatch, own, groups):
    for group, files in groups.items():
        Path("cgroup", group).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            Path("cgroup", group, name).write_text(text)
    if own:
        Path("own").write_text(own)
    monkeypatch.setattr(host_limits, "OWN_GROUPS", Path("own"))
    monkeypatch.setattr(host_limits, "MOUNT", Path("cgroup"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=MACHINE[0], available=MACHINE[1]))


LIMITED = {
    "Docker, v2": ("0::/\n", {".": v2(16 * GIB)}),
    "Docker, v1, which mounts its own group as the root": ("4:memory:/docker/1f\n3:cpu:/\n", {"memory": v1(16 * GIB)}),
    "Slurm, v2": ("0::/slurm/job_7/task_0\n", {"slurm/job_7": v2(16 * GIB), "slurm/job_7/task_0": v2("max")}),
    "Slurm, v1": ("4:memory:/job/0\n0::/\n", {"memory/job": v1(16 * GIB), "memory/job/0": v1(NO_V1_LIMIT)}),
}
UNLIMITED = {
    "no cgroups, as on Windows": (None, {}),
    "v2": ("0::/user.slice\n", {"user.slice": v2("max")}),
    "v1": ("4:memory:/\n", {"memory": v1(NO_V1_LIMIT)}),
    "another group's limit": ("0::/ours\n", {"ours": v2("max"), "theirs": v2(GIB)}),
}


@pytest.mark.parametrize("case", LIMITED)
def test_a_limit_leaves_what_the_group_does_not_hold(monkeypatch, case):
    live_in(monkeypatch, *LIMITED[case])
    assert host_limits.measure() == (16 * GIB, 13 * GIB)


@pytest.mark.parametrize("case", UNLIMITED)
def test_without_a_limit_it_is_the_machines_memory(monkeypatch, case):
    live_in(monkeypatch, *UNLIMITED[case])
    assert host_limits.measure() == MACHINE


def test_a_teacher_that_fits_the_machine_and_not_the_job_is_streamed(world, monkeypatch):
    weights = sum(file.stat().st_size for file in world.teacher.glob("*.safetensors"))
    live_in(monkeypatch, "0::/\n", {".": v2(3 * GIB + weights // 2)})
    assert "The teacher is streamed" in run("cache", world.distill_logits, "cache_dir=cache", "data.limit=4")


def test_the_plan_warns_of_a_job_that_is_too_small(world, monkeypatch):
    live_in(monkeypatch, "0::/\n", {".": {"memory.max": str(GIB // 4), "memory.stat": ""}})
    assert "of host memory; train a LoRA" in run("plan", world.sft)
