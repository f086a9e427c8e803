"""What glibc does with freed memory.

Each case has a process of its own. Earlier tests leave free blocks in the heap, and some make an allocation fail.
"""

import os
import platform
import subprocess
import sys

import pytest

import tiny
from stillhouse.engine.host_memory import USERS_SETTINGS

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries are left as they are")
START = """
import psutil
from stillhouse.engine.host_memory import Trimmer, reusing_blocks

MIB, start = 2**20, psutil.Process().memory_info().rss
def grown(): print(round((psutil.Process().memory_info().rss - start) / MIB))
"""


def numbers_printed_by(code, **settings):
    command = [sys.executable, "-c", START + code]
    environment = {name: value for name, value in os.environ.items() if name not in USERS_SETTINGS} | settings
    found = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return list(map(int, found.stdout.split()))


def test_a_large_block_is_reused_while_asked_and_given_back_as_usual_afterwards():
    code = """
with reusing_blocks():
    for _ in range(3):
        bytearray(100 * MIB)
        grown()
bytearray(300 * MIB)
Trimmer(-1).check()
bytearray(300 * MIB)
grown()
"""
    assert numbers_printed_by(code) == pytest.approx([100, 100, 100, 0], abs=5)


def test_freed_blocks_are_given_back_once_they_pass_the_limit_even_behind_one_in_use():
    code = """
trimmer, in_use = Trimmer(150 * MIB), []
with reusing_blocks():
    for size in (100, 200):
        block = bytearray(size * MIB)
        in_use.append(bytearray(MIB))
        del block
        trimmer.check()
        grown()
"""
    assert numbers_printed_by(code) == pytest.approx([101, 2], abs=5)


def test_a_users_own_settings_outlast_ours():
    code = """
with reusing_blocks():
    pass
bytearray(100 * MIB)
grown()
"""
    held = numbers_printed_by(code, MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**30))
    assert held == pytest.approx([100], abs=5)


def test_a_streamed_teacher_on_a_cpu_pays_for_a_large_blocks_pages_only_once():
    tiny.model(num_hidden_layers=4).save_pretrained("model")
    code = """
import contextlib, pathlib, resource, sys, torch
from stillhouse.corpus.examples import Example
from stillhouse.recipe import schema
from stillhouse.targets.teacher import Teacher

def faults(): return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
def take_a_large_block(*_):
    before = faults()
    bytearray(64 * MIB)
    print(faults() - before)

with contextlib.redirect_stdout(sys.stderr):
    spec = schema.Teacher(name="model", max_memory=1)
    teacher = Teacher(pathlib.Path("model"), spec, "fp32", torch.device("cpu"), None, [-1])
for layer in teacher.model.layers:
    layer.register_forward_pre_hook(take_a_large_block)
teacher.targets([Example(torch.arange(3, 20), "a test", None)], teacher.batching())
"""
    assert min(numbers_printed_by(code)) < 32  # a new block takes that many of even the largest pages
