"""The bridge against Gloo, on groups of 2 to 5 real ranks."""

import os
import signal
import time
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.comm.bridge import mesh
from lightning_hetero.comm.errors import PeerLost, ProtocolError
from support.collectives import CALLS, LAYOUTS, compare_backends, groups_of
from support.pool import Pool, Ranks

REDUCIBLE = [
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.int64,
]
LENGTHS = st.sampled_from([0, 1, 2, 1000, 16_383, 16_384, 65_536, 262_145, 700_001]) | st.integers(0, 40)


@pytest.fixture(scope="module")
def five(tmp_path_factory):
    pool = Pool(5, "gloo", keeps_groups=True)
    yield Ranks(pool, tmp_path_factory.mktemp("five"))
    pool.close()


@pytest.mark.parametrize("call", CALLS)
@settings(max_examples=25)
@given(
    size=st.integers(2, 5),
    length=LENGTHS,
    dtype=st.sampled_from(REDUCIBLE),
    operation=st.sampled_from(["SUM", "PRODUCT", "MIN", "MAX"]),
    layout=st.sampled_from(list(LAYOUTS)),
    root=st.integers(0, 4),
    background=st.booleans(),
)
def test_each_collective_gives_what_gloo_gives(five, call, size, length, dtype, operation, layout, root, background):
    case = (call, size, length, dtype, operation, layout, root % size, background)
    five.run(lambda rig: compare_backends(*case))


def on_three(function, **options):
    """A scenario for a fresh bridge of ranks 0 to 2."""

    def scenario(rig):
        dist.barrier()
        group = dist.new_group([0, 1, 2], backend="bridge", **options)
        try:
            return function(rig.rank, group) if rig.rank < 3 else None
        finally:
            dist.barrier()
            dist.destroy_process_group(group)

    return scenario


@pytest.mark.parametrize("length", [100, 1_000_003])
def test_every_rank_gets_the_same_bits(five, length):
    def add(rank, group):
        tensor = torch.randn(length, generator=torch.Generator().manual_seed(rank)) * 1000**rank
        dist.all_reduce(tensor, group=group)
        return tensor

    first, second, third = five.run(on_three(add))[:3]
    assert torch.equal(first, second)
    assert torch.equal(first, third)


def test_dtypes_and_operations_that_gloo_lacks(five):
    def check(rank, group):
        names = "bool int16 uint16 uint32 uint64 complex32 complex64 complex128 float8_e4m3fn float8_e5m2"
        for dtype in (getattr(torch, name) for name in names.split()):
            summed, sent = torch.tensor([rank, 0]).to(dtype), torch.tensor([rank, 0]).to(dtype)
            group.allreduce([summed]).wait()
            dist.broadcast(sent, 2, group)
            for result, value in [(summed, 3), (sent, 2)]:
                assert torch.equal(result.view(torch.uint8), torch.tensor([value, 0]).to(dtype).view(torch.uint8))
        for name, values, expected in [
            ("AVG", [1.0, 2.0, 6.0], 3),
            ("AVG", [-1, -2, -4], -2),
            ("BAND", [7, 6, 3], 2),
            ("BOR", [1, 2, 8], 11),
            ("BXOR", [1, 3, 8], 10),
        ]:
            dist.all_reduce(tensor := torch.tensor(values[rank]), getattr(dist.ReduceOp, name), group)
            assert tensor == expected

    five.run(on_three(check))


def test_objects_futures_and_inference_mode(five):
    def check(rank, group):
        own, everyone = {"rank": "x" * 100_000 * rank}, [None] * 3
        dist.all_gather_object(everyone, own, group)
        assert [len(each["rank"]) for each in everyone] == [0, 100_000, 200_000]
        dist.gather_object(rank, everyone if rank == 1 else None, 1, group)
        assert rank != 1 or everyone == [0, 1, 2]
        dist.broadcast_object_list(sent := [rank, own], 2, group)
        assert sent[0] == 2
        with torch.inference_mode():
            tensors = [torch.full((2, 50_000), float(index)).T for index in range(4)]
            works = [dist.all_reduce(each, group=group, async_op=True) for each in tensors]
            dist.barrier(group)
        assert works[0].is_completed()
        assert works[3].get_future().wait()[0] is tensors[3]
        assert all(work.wait() for work in works)
        assert [float(each.mean()) for each in tensors] == [0, 3, 6, 9]
        with pytest.raises(NotImplementedError, match="point-to-point"):
            dist.send(tensors[0], (rank + 1) % 3, group)

    five.run(on_three(check))


def test_a_large_all_reduce_sends_the_least_that_any_can(five):
    def sent_over_size(rank, group):
        with mock.patch.object(mesh, "_try_send", wraps=mesh._try_send) as send:
            dist.all_reduce(tensor := torch.ones(3_000_000), group=group)
            large = sum(len(call.args[2]) for call in send.call_args_list)
            send.reset_mock()
            dist.all_reduce(torch.ones(1000), group=group)
        return large / tensor.nbytes, send.call_count

    assert five.run(on_three(sent_over_size))[:3] == [(pytest.approx(2 * 2 / 3, rel=1e-3), 2)] * 3


MISMATCHES = {
    "collective": lambda rank, group: dist.barrier(group) if rank else dist.all_reduce(torch.ones(3), group=group),
    "size": lambda rank, group: dist.all_reduce(torch.ones(3 + rank * 10**6), group=group),
    "dtype": lambda rank, group: dist.all_reduce(torch.ones(3, dtype=torch.int32 if rank else None), group=group),
    "nobody sends": lambda rank, group: dist.broadcast(torch.ones(3), (rank + 1) % 3, group),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_ranks_that_call_different_collectives_are_told_so(five, name):
    def check(rank, group):
        with pytest.raises((ProtocolError, PeerLost), match=r"rank \d called \w+\(.*while rank \d called \w+\("):
            MISMATCHES[name](rank, group)
        with pytest.raises(PeerLost, match="earlier collective"):
            dist.barrier(group)

    five.run(on_three(check))


def test_a_gather_of_the_wrong_size_is_named(five):
    def check(rank, group):
        with pytest.raises((ProtocolError, PeerLost), match=r"gave \d+ bytes for a tensor of \d+ bytes"):
            dist.all_gather([torch.empty(1 + rank) for _ in range(3)], torch.ones(1 + rank), group)

    five.run(on_three(check))


def test_a_rank_that_does_not_call_is_named_after_the_timeout(five):
    def check(rank, group):
        if rank != 1:
            with pytest.raises(PeerTimeout, match="for rank 1 during barrier"):
                dist.barrier(group)

    five.run(on_three(check, timeout=timedelta(seconds=2)))


def test_a_frozen_rank_is_named_at_the_timeout_and_an_idle_link_stays_up(five):
    def check(rank, group):
        dist.all_gather_object(pids := [None] * 3, os.getpid(), group)
        if rank == 1:
            time.sleep(3)
        dist.barrier(group)
        if rank == 1:
            time.sleep(0.2)
            return os.kill(os.getpid(), signal.SIGSTOP)
        try:
            with pytest.raises(PeerTimeout, match="for rank 1 during barrier"):
                dist.barrier(group)
        finally:
            if rank == 0:
                time.sleep(1.5)
                os.kill(pids[1], signal.SIGCONT)
        return None

    def scenario(rig):
        with mock.patch.dict(os.environ, HETERO_TIMEOUTS='{"silence": 1}'):
            return on_three(check, timeout=timedelta(seconds=6))(rig)

    five.run(scenario)


def test_groups_listen_on_loopback_and_leave_nothing_open(five):
    def scenario(rig):
        groups_of(5)
        process, counts = psutil.Process(), []
        assert {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
        for _ in range(3):
            on_three(lambda rank, group: dist.barrier(group))(rig)
            counts.append((process.num_fds(), process.num_threads()))
        # A thread that has been joined is still listed for a moment.
        deadline = time.monotonic() + 10
        while process.num_fds() > counts[0][0] or process.num_threads() > counts[0][1]:
            assert time.monotonic() < deadline, counts
            time.sleep(0.01)

    five.run(scenario)
