import time
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch

from lightning_hetero.comm.abort import GroupAborter
from lightning_hetero.comm.backends import RankLocation
from lightning_hetero.comm.world import World
from lightning_hetero.devices import device_for


@pytest.fixture(params=["one node", "several nodes"])
def in_world(request):
    """On Gloo, the ranks of one node have sockets of their own."""
    apart = request.param == "several nodes"

    def in_world(function, timeout=30):
        def scenario(rig):
            world = World(device_for(torch.device("cpu")), timedelta(seconds=timeout), nullcontext, GroupAborter())
            world.open(rig.backend, [RankLocation(rank * apart, "Linux", "cpu", "") for rank in range(rig.size)])
            result = function(world)
            world.close()
            return result

        return scenario

    return in_world


def test_values_of_any_size_arrive_whole(ranks, in_world):
    sizes = [0, 440, 470, 480, 490, 505, 5000, 10, 40_000, 3_000_000, 1]

    def exchange(world):
        return [world.channel.exchange("testing", bytes([world.rank]) * (size * world.rank)) for size in sizes]

    expected = [[bytes([rank]) * (size * rank) for rank in range(ranks.size)] for size in sizes]
    assert all(result == expected for result in ranks.run(in_world(exchange)))


def test_tensors_of_every_shape_and_dtype(two_ranks, in_world):
    tensors = [
        torch.arange(12.0).view(3, 4).T,
        torch.arange(100)[7:20:5],
        torch.arange(8)[3:4].expand(2),
        torch.arange(8)[::4][:1],
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.empty(0, 3),
        torch.tensor([True, False]),
        torch.tensor([1 + 2j]).conj(),
    ]
    results = two_ranks.run(in_world(lambda world: world.channel.broadcast("testing", tensors)))
    torch.testing.assert_close(results[1], tensors, rtol=0, atol=0)


def test_a_rank_can_collect_a_large_exchange_while_another_is_busy_elsewhere(two_ranks, in_world):
    def collect_apart(world):
        pending = world.channel.post("testing", b"x" * 100_000)
        if world.rank == 0:
            pending.result()
        else:
            time.sleep(0.2)
        torch.distributed.barrier()
        return [len(value) for value in pending.result()]

    assert two_ranks.run(in_world(collect_apart)) == [[100_000] * 2] * 2


def test_ranks_on_different_paths_get_an_error(ranks, in_world):
    ranks.refuse(
        in_world(lambda world: world.channel.exchange("saving" if world.rank else "logging", None)),
        "rank 0 is logging while rank 1 is saving",
    )


def test_the_short_time_that_gloo_has_to_connect_does_not_limit_later_waits(two_ranks, in_world):
    def late(world):
        time.sleep(2.5 * world.rank)
        world.finish(world.start_sum(total := torch.ones(1)))
        time.sleep(2.5 * world.rank)
        return total.item(), world.channel.exchange("testing", world.rank)

    def scenario(rig):
        with mock.patch.dict("os.environ", HETERO_TIMEOUTS='{"gloo_connect": 10}'):
            torch.distributed.barrier()
            return in_world(late)(rig)

    assert two_ranks.run(scenario) == [(2, [0, 1])] * 2


def test_sums_of_any_size_and_dtype_may_be_open_together_and_end_in_any_order(ranks, in_world):
    kinds = [(0, torch.float32), (3, torch.bfloat16), (900_000, torch.float32), (2_000_000, torch.float64)]

    def part(rank, count, dtype):
        return torch.rand(count, generator=torch.Generator().manual_seed(rank)).to(dtype)

    def add(world):
        totals = [part(world.rank, *kind) for kind in 2 * kinds]
        waits = list(map(world.start_sum, totals))
        world.channel.exchange("testing", None)
        for wait in reversed(waits):
            world.finish(wait)
        return totals

    first, *others = ranks.run(in_world(add))
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)
    torch.testing.assert_close(first, [sum(part(rank, *kind) for rank in range(ranks.size)) for kind in 2 * kinds])
