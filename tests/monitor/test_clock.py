"""Timing on the stand-in's streams in simulated time, through the class that drives CUDA."""

import pytest
import torch

from lightning_hetero.devices.cuda import Cuda
from lightning_hetero.monitor.clock import Clock, StepTimer
from support.standin_streams import Streams


class SimulatedTime:
    now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_queued_work_counts_as_work_and_a_late_reading_does_not_wait():
    device = Cuda(torch.device("cuda", 0))
    device._api = Streams(host := SimulatedTime())
    timer, readers, stream = StepTimer(clock := Clock(device)), [], device._api.current_stream()
    for _ in range(3):
        timer.start()
        host.sleep(1.5)  # A fetch, of which the optimizer's queued work hides a second.
        timer.loaded()
        stream.launch(seconds=5)
        readers.append(timer.next_timing())
        with clock.waiting():
            stream.synchronize()
            host.sleep(2)
        stream.launch(seconds=1)
        timer.stop()
    timer.start()
    stream.launch(seconds=5)
    last = timer.next_timing()
    before = host.now
    assert readers[2]() == pytest.approx((6.5, 2, 1, 0, 0.5))
    assert host.now == before
    assert last() == pytest.approx((6, 2, 1, 0, 0))
    assert host.now == before + 6


@pytest.mark.parametrize(
    ("message", "recognised"),
    [
        ("CUDA error: out of memory", True),
        ("backend='inductor' raised:\nOutOfMemoryError: HIP out of memory.", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Backward ran out of memory with only part of the gradient", False),
    ],
)
def test_cudas_other_ways_to_run_out_of_memory(message, recognised):
    assert Cuda(torch.device("cuda", 0)).is_out_of_memory(RuntimeError(message)) == recognised


def test_a_wait_for_other_ranks_does_not_count_as_loading():
    device = Cuda(torch.device("cuda", 0))
    device._api = Streams(host := SimulatedTime())
    (timer := StepTimer(clock := Clock(device))).start()
    host.sleep(1)
    with clock.waiting():
        host.sleep(2)
    timer.loaded()
    host.sleep(4)
    assert timer.next_timing()() == pytest.approx((5, 2, 0, 0, 1))
