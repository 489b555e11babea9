import itertools
import random
from statistics import median

import pytest

from lightning_hetero.balance.balancer import Balancer
from support.simulation import MovingLoad, Simulation, cpu, gpu, random_costs, slowed

KINDS = [cpu(1, fixed=2), gpu(0.02, full_at=200, fixed=1), cpu(0.3, fixed=1), gpu(0.1, full_at=64, fixed=1)]
WORLDS = {
    "3:1": ([cpu(1, fixed=3), cpu(3, fixed=9)], 128),
    "100:1": ([cpu(0.01), cpu(1)], 1024),
    "a GPU that never fills": ([gpu(0.02, full_at=500), cpu(1, fixed=2)], 128),
    "a GPU that fills": ([gpu(0.05, full_at=300, fixed=1), cpu(0.2, fixed=1)], 512),
    "two GPUs and a CPU": ([gpu(0.01, full_at=512), gpu(0.04, full_at=128), cpu(1)], 1536),
    "64 ranks of four kinds": (KINDS * 16, 64 * 128),
    "1,024 ranks of four kinds": (KINDS * 256, 1024 * 128),
}


@pytest.mark.parametrize("name", WORLDS)
def test_three_changes_and_ten_steps_come_within_5_percent(name):
    simulation = Simulation(*WORLDS[name]).run(10)
    assert simulation.changes <= 3
    assert simulation.excess() < 0.05


@pytest.mark.parametrize(
    ("ranks", "worlds", "stragglers"), [(2, 100, 0), (3, 100, 0), (8, 100, 2), (64, 20, 1), (1024, 1, 0)]
)
def test_random_worlds(ranks, worlds, stragglers):
    """The stragglers hold a GPU whose floor is nearly the whole step, and whose spare room takes more probes."""
    late = 0
    for seed in range(worlds):
        simulation = Simulation(random_costs(random.Random(seed), ranks, 128), 128 * ranks).run(10)
        assert simulation.changes <= 3
        if simulation.excess() >= 0.05:
            late += 1
            assert simulation.run(3).excess() < 0.05
    assert late <= stragglers


@pytest.mark.parametrize("name", WORLDS)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_slows_down_and_recovers_is_followed_as_quickly(name, rank):
    simulation = Simulation(*WORLDS[name]).run(16)
    healthy = simulation.costs[rank]
    for cost in (slowed(healthy, 3), healthy):
        simulation.costs[rank], simulation.changes = cost, 0
        assert simulation.run(10).excess() < 0.05
        assert simulation.changes <= 3
        simulation.run(6)


@pytest.mark.parametrize("seed", range(5))
def test_a_slowdown_is_followed_through_noise(seed):
    simulation = Simulation([cpu(1), cpu(1)], 128, noise=0.2, seed=seed).run(40)
    simulation.costs[1] = cpu(3)
    assert simulation.run(10).balancer.sizes[0] >= 86


@pytest.mark.parametrize("name", list(WORLDS)[:5])
@pytest.mark.parametrize("seed", range(4))
def test_20_percent_noise_does_not_make_the_plan_flap(name, seed):
    simulation = Simulation(*WORLDS[name], noise=0.2, seed=seed).run(100)
    simulation.changes = 0
    assert simulation.run(300).changes <= 1
    assert simulation.excess() < 0.1


@pytest.mark.parametrize(("ranks", "steps"), [(2, 1000), (64, 200), (1024, 40)])
def test_equal_ranks_stay_equal_under_noise(ranks, steps):
    simulation = Simulation([cpu(1, fixed=5)] * ranks, 64 * ranks, noise=0.2).run(steps)
    assert simulation.changes == 0


@pytest.mark.parametrize("part", [1.0, 0.5])
def test_a_load_that_moves_to_another_rank_is_followed_at_once_even_from_the_middle_of_a_step(part):
    balancer = Balancer(128, [1, 1])

    def step(*per_sample):
        balancer.advance([each * size for each, size in zip(per_sample, balancer.sizes, strict=True)], 0)

    for _ in range(20):
        step(1, 3)
    assert balancer.sizes == (96, 32)
    step(1 + 2 * part, 3 - 2 * part)
    assert balancer.sizes == ((32, 96) if part == 1 else (64, 64))
    step(3, 1)
    assert balancer.sizes == (32, 96)


def test_a_load_that_moves_as_a_plan_starts_is_not_taken_for_a_flat_curve():
    balancer = Balancer(128, [1, 1])

    def step(*per_sample):
        balancer.advance([each * size for each, size in zip(per_sample, balancer.sizes, strict=True)], 0)

    for _ in range(20):
        step(1, 3)
    while balancer.sizes == (96, 32):
        step(1.15, 3)
    step(3, 1)
    assert balancer.sizes == (32, 96)


@pytest.mark.parametrize(("step_seconds", "usual", "worst"), [(0.25, 0.81, 0.72), (0.1, 0.87, 0.7)])
def test_a_load_that_moves_every_5_seconds_costs_little_more_than_a_step_each_time(step_seconds, usual, worst):
    cost = cpu(step_seconds / 102, fixed=step_seconds / 17)
    worlds = [MovingLoad(cost, 128, period=5, seed=seed) for seed in range(30)]
    for world in worlds:
        world.efficiency(12)
    efficiencies = [world.efficiency(100) for world in worlds]
    assert median(efficiencies) > usual
    assert min(efficiencies) > worst


def test_short_steps_are_pooled_and_still_followed():
    simulation = Simulation([cpu(1e-5), cpu(1e-5)], 128).run(40)
    simulation.costs[1] = cpu(3e-5)
    assert simulation.run(10).changes == 0
    assert simulation.run(60).balancer.sizes == (96, 32)


def test_outliers_are_ignored():
    balancer = Balancer(128, [1, 1])
    for step in range(100):
        balancer.advance([1.0, 20.0 if step % 10 in (4, 5) else 1.0], step + 1)
        assert balancer.sizes == (64, 64)


def test_a_rank_that_was_squeezed_out_wins_its_share_back():
    simulation = Simulation([cpu(1), cpu(1000)], 64).run(10)
    assert simulation.balancer.sizes == (63, 1)
    simulation.costs[1] = cpu(1)
    assert simulation.run(10).excess() < 0.05


def test_a_plan_starts_past_what_has_been_fetched():
    balancer, fetched = Balancer(8, [1, 1]), {}
    for step in range(20):
        for ahead in range(step, step + 5):
            fetched.setdefault(ahead, balancer.split(ahead, 8))
        assert balancer.sizes == fetched[step]
        with balancer.frontier() as frontier:
            balancer.advance([balancer.sizes[0], 3 * balancer.sizes[1]], frontier)
    assert (fetched[6], fetched[7]) == ((4, 4), (6, 2))


def test_pinned_shares_never_move():
    balancer = Balancer(8, [1, 3], pinned=True)
    for step in range(20):
        balancer.advance([1.0, 50.0], step + 1)
    assert balancer.sizes == (2, 6)


def plans_for(balancer, seconds, steps, stall=lambda sizes: 0.0):
    plans = []
    for step in range(steps):
        plans.append(sizes := balancer.sizes)
        balancer.advance(seconds(sizes, step), step + 1, stall=stall(sizes))
    return plans


@pytest.mark.parametrize("seed", range(10))
def test_rows_of_unequal_length_do_not_make_the_plan_flap(seed):
    rng = random.Random(seed)

    def seconds(sizes, _):
        return [
            1e-4 + slowness * sum(rng.lognormvariate(-3, 0.7) for _ in range(n))
            for slowness, n in zip((1, 3), sizes, strict=True)
        ]

    plans = plans_for(Balancer(32, [1, 1], idles=True), seconds, 300)[30:]
    assert sum(before != after for before, after in itertools.pairwise(plans)) <= 4
    assert all(6 <= slow <= 10 for _, slow in plans)


def test_a_rank_that_holds_the_others_up_sits_out_and_is_tried_again():
    def seconds(sizes, step):
        return [0.01 * sizes[0], 1e-4 + (0.2 if step < 100 else 0.01) * sizes[1]]

    plans = plans_for(Balancer(8, [1, 1], idles=True), seconds, 600)
    assert set(plans[15:100]) == {(8, 0)}
    assert plans[-1] == (4, 4)


@pytest.mark.parametrize(("sharing", "expected"), [(0.01, (24, 8)), (0.2, (32, 0))])
def test_a_rank_below_the_floor_shares_statistics_or_sits_out_whichever_is_faster(sharing, expected):
    balancer = Balancer(32, [1, 1], minimum=2, idles=True, floor=16)
    plans = plans_for(
        balancer,
        lambda sizes, _: [0.01 * sizes[0], 1e-4 + 0.03 * sizes[1]],
        60,
        lambda sizes: sharing * (0 < sizes[1] < 16),
    )
    assert set(plans[20:]) == {expected}


def test_a_curve_that_two_lucky_timings_made_flat_is_timed_again():
    simulation = Simulation([cpu(0.001), cpu(0.002)], 128).run(3)
    simulation.costs[1] = cpu(0.004)
    assert simulation.run(4).excess() > 0.4
    assert simulation.run(30).excess() < 0.05


@pytest.mark.parametrize("seed", range(5))
def test_a_curve_that_is_really_flat_is_not_timed_again_and_again(seed):
    simulation = Simulation([cpu(0.0005), gpu(0.001, 150), gpu(0.001, 150)], 192, noise=0.05, seed=seed).run(100)
    settled = simulation.changes
    assert simulation.run(400).changes - settled <= 1
    assert simulation.excess() < 0.05
