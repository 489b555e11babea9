import platform

import pytest

from support.processes import run_python

HOLES = """
import torch
from lightning_hetero.devices import device_for

def returned(megabytes):
    blocks = [b"1" * (1 << 20) for _ in range(megabytes)]
    del blocks[::2]
    before = cpu.memory()
    cpu.before_backward()
    return (before - cpu.memory()) >> 20

cpu = device_for(torch.device("cpu"))
cpu.prepare()
cpu.before_backward()
print(returned(200), returned(200))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_the_heaps_holes_are_returned_only_while_it_grows(tmp_path):
    growing, steady = map(int, run_python("-c", HOLES, cwd=tmp_path).split()[-2:])
    assert growing > 90
    assert steady < 10
