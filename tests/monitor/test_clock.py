"""Timing on a simulated queue, through the class that drives CUDA."""

import pytest
import torch

from lightning_hetero.devices.cuda import Cuda
from lightning_hetero.monitor.clock import Clock, StepTimer


class Queue:
    """The part of `torch.cuda` that timing uses, with a clock for the host and one for the device."""

    def __init__(self):
        self.host = self.drained_at = 0.0
        queue = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, stream):
                self.at = max(queue.host, queue.drained_at)

            def synchronize(self):
                queue.host = max(queue.host, self.at)

            def elapsed_time(self, end):
                assert queue.host >= end.at
                return 1000 * (end.at - self.at)

        self.Event = Event

    def current_stream(self, device):
        return self

    def launch(self, seconds):
        self.drained_at = max(self.host, self.drained_at) + seconds


def test_queued_work_counts_as_work_and_a_late_reading_does_not_wait():
    device = Cuda(torch.device("cuda", 0))
    queue = device._api = Queue()
    timer, readers = StepTimer(clock := Clock(device)), []
    for _ in range(3):
        timer.start()
        queue.host += 1.5  # A fetch, of which the optimizer's queued work hides a second.
        timer.loaded()
        queue.launch(5)
        readers.append(timer.lap())
        with clock.waiting():
            queue.host = queue.drained_at + 2
        queue.launch(1)
        timer.stop()
    timer.start()
    queue.launch(5)
    timer.lap()
    before = queue.host
    assert readers[2]() == pytest.approx((6.5, 2, 1, 0, 0.5))
    assert queue.host == before < queue.drained_at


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
