"""What glibc does with freed memory. Each case has a process of its own, whose heap has no free blocks yet."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other C libraries are left as they are")
START = """
import psutil
from stillhouse.engine.host_memory import Trimmer, reusing_blocks

MIB, start = 2**20, psutil.Process().memory_info().rss
def grown(): print(round((psutil.Process().memory_info().rss - start) / MIB))
"""


def mebibytes_held(code, **settings):
    command = [sys.executable, "-c", START + code]
    found = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=True)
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
    assert mebibytes_held(code) == pytest.approx([100, 100, 100, 0], abs=5)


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
    assert mebibytes_held(code) == pytest.approx([101, 2], abs=5)


def test_a_users_own_settings_outlast_ours():
    code = """
with reusing_blocks():
    pass
bytearray(100 * MIB)
grown()
"""
    held = mebibytes_held(code, MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**30))
    assert held == pytest.approx([100], abs=5)
