from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.caps import CappedCost, fit_to_caps, num_micro_batches
from lightning_hetero.balance.curve import Curve
from lightning_hetero.balance.planner import best_split, slowest_seconds
from support.simulation import best_time, cpu, gpu, step_time


@given(st.lists(st.tuples(st.integers(0, 50), st.none() | st.integers(1, 40)), min_size=1, max_size=6))
def test_a_split_is_moved_within_the_caps_if_it_can_be(ranks):
    sizes, caps = zip(*ranks, strict=True)
    fitted, limits = fit_to_caps(sizes, caps), [cap or sum(sizes) for cap in caps]
    assert sum(fitted) == sum(sizes)
    if sum(limits) >= sum(sizes):
        assert all(min(size, limit) <= new <= limit for size, new, limit in zip(sizes, fitted, limits, strict=True))


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9), st.integers(4, 8), st.booleans()), min_size=3, max_size=3)
)
def test_the_planner_matches_brute_force(ranks):
    costs = [
        CappedCost(Curve([(0, 2 + fixed), (1, 2 + fixed + slope)]), cap, 1, cap if hard else 12)
        for fixed, slope, cap, hard in ranks
    ]
    splits = (sizes for sizes in product(range(1, 11), repeat=3) if sum(sizes) == 12)
    assert slowest_seconds(costs, best_split(costs, 12)) == min(slowest_seconds(costs, sizes) for sizes in splits)


def settle(one_pass, other, cap, once, can_split=True):
    def capped(size):
        return once + num_micro_batches(size, cap) * one_pass(size / num_micro_batches(size, cap))

    balancer = Balancer(256, [1, 1])
    balancer.set_caps([cap, None], can_split=False)
    balancer.start_within_caps()
    for step in range(20):
        balancer.set_caps([cap, None], can_split)
        balancer.advance([capped(balancer.sizes[0]), other(balancer.sizes[1])], step + 1, [once, 0])
    return balancer.sizes, step_time([capped, other], balancer.sizes) / best_time([capped, other], 256)


def test_a_fast_small_card_gets_more_than_it_can_hold():
    sizes, over_best = settle(gpu(0.1, full_at=32, fixed=2), cpu(1), cap=32, once=10)
    assert sizes[0] > 6 * 32
    assert over_best < 1.05


def test_it_stops_short_of_a_micro_batch_that_would_not_pay():
    sizes, over_best = settle(gpu(0.5, full_at=100), cpu(0.4), cap=100, once=0)
    assert sizes[0] == 100
    assert over_best < 1.05


def test_a_cap_is_a_limit_where_steps_cannot_be_split():
    assert settle(cpu(0.1), cpu(1), cap=32, once=0, can_split=False)[0] == (32, 224)
