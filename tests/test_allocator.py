import platform

import psutil
import pytest
import torch

from bundlerec.training.allocator import SLACK, HeapWatch, reusing_memory


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the options are glibc's")
def test_holes_in_the_heap_do_not_pile_up():
    process, watch, pins, sizes = psutil.Process(), HeapWatch(), [], []
    with reusing_memory():
        for step in range(64):
            # Each is too large for the holes before it, which the pins keep apart. In all they take 4 GB.
            large = torch.ones(2**24 + 2**12 * step)
            pins.append([torch.empty(2**18) for _ in range(4)])
            del large
            watch.after_step()
            sizes.append(process.memory_info().rss)
    assert max(sizes) < 1.5 * sizes[0] + 2 * SLACK
