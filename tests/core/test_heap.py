import platform
import subprocess
import sys

import pytest

# In a process of its own, since what a heap holds depends on all that ran before.
_SCRIPT = """
import mmap, torch
from xnnconfigs.core import heap

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

def is_kept(floats):
    torch.ones(floats)
    return resident() - start > 2 * floats

start = resident()
with heap.reused():
    print(is_kept(2**25))
heap.allow_tuning()
with heap.reused():
    print(is_kept(2**25))
print(is_kept(2**26))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it configures glibc")
def test_freed_memory_is_kept_inside_the_block_of_our_own_process_alone():
    done = subprocess.run([sys.executable, "-c", _SCRIPT], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "True", "False"], done.stderr
