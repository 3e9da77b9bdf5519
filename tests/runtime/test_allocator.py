import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource, runpy, sys
keeping_memory = runpy.run_path(sys.argv[1])["keeping_memory"]

def faults():
    counts = []
    for _ in range(3):
        blocks = [bytearray(20 << 20) for _ in range(5)]
        del blocks
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    return counts[-1] - counts[-2]

with keeping_memory():
    inside = faults()
print(inside, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_memory_is_reused_inside_and_given_back_after():
    from trainctl.runtime import allocator

    printed = subprocess.run([sys.executable, "-c", SCRIPT, allocator.__file__], capture_output=True, check=True).stdout
    inside, after = map(int, printed.split())
    assert inside < 10 < after
