import platform
import subprocess
import sys

import pytest

STEPS = """
import resource, torch
from seawall.runtime.devices import workers

def page_faults(_):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    activations = [bytearray(20 << 20) for _ in range(10)]
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

torch.set_num_threads(2)
with workers(2, torch.device("cpu")) as mapper:
    (faults,) = mapper(lambda _: [page_faults(step) for step in range(6)], [0])
print(faults[0], faults[-1])
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a setting of glibc")
def test_a_worker_reuses_the_pages_of_its_earlier_steps():
    # In a process of its own, since the setting lasts.
    first, last = map(int, subprocess.check_output([sys.executable, "-c", STEPS]).split())
    assert last <= first / 10
