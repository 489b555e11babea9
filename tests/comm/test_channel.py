import time
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import torch

from lightning_hetero.comm.world import World
from lightning_hetero.devices import device_for


def in_world(function):
    def scenario(rig):
        world = World(device_for(torch.device("cpu")), timedelta(seconds=30), nullcontext)
        world.open(rig.backend, [])
        result = function(world)
        world.close()
        return result

    return scenario


def test_values_of_any_size_arrive_whole(ranks):
    sizes = [0, 440, 470, 480, 490, 505, 5000, 10, 40_000, 3_000_000, 1]

    def exchange(world):
        return [world.channel.exchange("testing", bytes([world.rank]) * (size * world.rank)) for size in sizes]

    expected = [[bytes([rank]) * (size * rank) for rank in range(ranks.size)] for size in sizes]
    assert all(result == expected for result in ranks.run(in_world(exchange)))


def test_tensors_of_every_shape_and_dtype(two_ranks):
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


def test_a_rank_can_collect_a_large_exchange_while_another_is_busy_elsewhere(two_ranks):
    def collect_apart(world):
        pending = world.channel.post("testing", b"x" * 100_000)
        if world.rank == 0:
            pending.result()
        else:
            time.sleep(0.2)
        torch.distributed.barrier()
        return [len(value) for value in pending.result()]

    assert two_ranks.run(in_world(collect_apart)) == [[100_000] * 2] * 2


def test_ranks_on_different_paths_get_an_error(ranks):
    ranks.refuse(
        in_world(lambda world: world.channel.exchange("saving" if world.rank else "logging", None)),
        "rank 0 is logging while rank 1 is saving",
    )


def test_the_short_time_that_gloo_has_to_connect_does_not_limit_later_waits(two_ranks):
    def late(world):
        time.sleep(2.5 * world.rank)
        world.finish(world.start_sum(total := torch.ones(1)))
        time.sleep(2.5 * world.rank)
        return total.item(), world.channel.exchange("testing", world.rank)

    def scenario(rig):
        with mock.patch("lightning_hetero.comm.world._GLOO_CONNECTS", timedelta(seconds=2)):
            torch.distributed.barrier()
            return in_world(late)(rig)

    assert two_ranks.run(scenario) == [(2, [0, 1])] * 2
