"""The code that drives CUDA, on the stand-in: each of its waits is needed, and enough."""

from contextlib import nullcontext
from functools import partial, partialmethod
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_hetero.comm import world
from lightning_hetero.comm.bridge.staging import BufferPool, StagedTensors
from lightning_hetero.devices import device_for
from lightning_hetero.devices.streamed import StreamDevice
from support.models import Net, fitted, samples
from support.standin_streams import Stream

pytestmark = [pytest.mark.standin, pytest.mark.parametrize("on_standin", ["cuda"], indirect=True)]


@pytest.mark.parametrize("wait", ["copy_to_host", "wait_for_inputs", "wait_stream"])
def test_a_fit_is_right_with_each_wait_and_wrong_without_it(on_standin, wait):
    def copy_and_do_not_wait(device, source, target):
        target.copy_(source, non_blocking=True)
        return lambda: None

    owner, replacement = {
        "copy_to_host": (StreamDevice, copy_and_do_not_wait),
        "wait_for_inputs": (StagedTensors, lambda _: None),
        "wait_stream": (Stream, lambda *_: None),
    }[wait]

    def fit(rig):
        return fitted(rig.trainer("lopsided", max_steps=3), Net(), rig.loader(samples(24), 4))

    def scenario(rig, removed):
        # A team of one sums on the side stream, as a node's GPUs do.
        with (
            mock.patch.object(world, "teams", return_value=[[0]] if wait == "wait_stream" else []),
            mock.patch.object(type(device_for(torch.device("standin"))), "team_backend", "bridge"),
            mock.patch.object(owner, wait, replacement) if removed else nullcontext(),
        ):
            return fit(rig)

    expected = on_standin.reference(fit)
    torch.testing.assert_close(on_standin.run(partial(scenario, removed=False))[0], expected)
    # Without the wait there is a race with the bridge's thread, which a busy machine may now and then win.
    fits = (on_standin.run(partial(scenario, removed=True))[0] for _ in range(5))
    assert not all(torch.allclose(found[name], expected[name], atol=1e-3) for found in fits for name in expected)


@pytest.mark.parametrize(("blocks", "expected"), [(True, [1, 2]), (False, [2, 2])])
def test_a_result_leaves_its_pinned_buffer_before_the_next_one_arrives_there(on_standin, blocks, expected):
    def scenario(rig):
        tensors = [torch.full((3,), value * rig.rank, device=rig.devices[rig.rank]) for value in (1, 2)]
        copy = partialmethod(torch.Tensor.copy_, non_blocking=True)
        with nullcontext() if blocks else mock.patch.object(torch.Tensor, "copy_", copy):
            for tensor in tensors:
                dist.broadcast(tensor, 1)
        return [int(tensor[0]) for tensor in tensors]

    assert on_standin.run(scenario)[0] == expected


@pytest.mark.parametrize(("waits", "expected"), [(True, 2), (False, float("nan"))])
def test_read_later_waits_for_its_value_and_for_nothing_after_it(on_standin, waits, expected):
    def scenario(_):
        scalar = torch.ones((), device="standin") * 2
        read = device_for(scalar.device).read_later(scalar)
        later = scalar.add_(1).to("cpu", non_blocking=True)
        with nullcontext() if waits else mock.patch.object(torch.standin.Event, "synchronize"):
            return read(), later.item()

    assert on_standin.run(scenario)[0] == pytest.approx((expected, float("nan")), nan_ok=True)


def test_a_gpu_is_not_given_the_unpinned_buffer_of_a_cpu_tensor(on_standin):
    def scenario(_):
        pool, before = BufferPool(), torch.ones(1, device="standin").to("cpu", non_blocking=True)
        for tensor in (torch.ones(4, 4).T, torch.ones(4, device="standin")):
            (stage := StagedTensors(pool)).bytes_of(tensor)
            has_stalled = not before.isnan()
            stage.wait_for_inputs()
            stage.finish()
        return has_stalled

    assert not on_standin.run(scenario)[0]
