from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.balance.balancer import remap_state
from lightning_hetero.balance.curve import Curve
from lightning_hetero.balance.planner import best_split
from lightning_hetero.balance.subsets import StepCosts

TOTAL = 256


def accounts(ranks, exchanging=0.0, islands=None, links=None):
    """``ranks`` holds each one's fixed cost and its cost a sample."""
    costs = [Curve([(0, fixed), (1, fixed + each)]) for fixed, each in ranks]
    count = len(costs)
    return StepCosts(
        costs, best_split(costs, TOTAL, 2), 2, False, exchanging, islands or range(count), links or [1] * count
    )


def dropped(found, droppable=None, fewest=1):
    verdict = found.best_subset(range(len(found.sizes)) if droppable is None else droppable, fewest)
    return verdict.ranks if verdict and verdict.is_gain else None


GPU, OLD_GPU, CPU = (10, 0.1), (12, 0.3), (80, 20)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (accounts([GPU, OLD_GPU]), None),
        (accounts([GPU, CPU]), (1,)),
        (replace(accounts([GPU, CPU]), idles=True, overheads={1: 5}), None),
        (replace(accounts([GPU, CPU]), idles=True, overheads={1: 70}), (1,)),
        (accounts([CPU, GPU, OLD_GPU, CPU]), (0, 3)),
        (accounts([GPU, OLD_GPU], exchanging=4), None),
        (accounts([GPU, OLD_GPU], exchanging=9), (1,)),
        (accounts([GPU] * 4, exchanging=200, links=[1, 50, 1, 1]), (1,)),
        (accounts([GPU] * 4, exchanging=200, links=[1, 50, 1, 45]), (1, 3)),
        (accounts([GPU, GPU, OLD_GPU], exchanging=30, islands=[0, 0, 2]), (2,)),
    ],
)
def test_who_is_worth_dropping(found, expected):
    assert dropped(found) == expected


@pytest.mark.parametrize(
    ("found", "is_tried"),
    [
        (accounts([(0.5, 0.001), (0.55, 0.003)], exchanging=0.03), True),
        (accounts([(0, 0.00002)] * 2, exchanging=0.0001), True),
        (accounts([(0, 0.001)] * 2, exchanging=0.005), False),
        (accounts([(0, 0.001)] * 16, exchanging=0.002), False),
    ],
    ids=["a large fixed cost", "a tiny model", "two useful ranks", "one of many"],
)
def test_a_subset_is_offered_with_no_predicted_gain_only_if_the_prediction_is_close(found, is_tried):
    estimate = found.best_subset(range(len(found.sizes)), 1)
    assert (estimate is not None and not estimate.is_gain) if is_tried else estimate is None


def test_only_those_who_may_leave_and_no_more_than_can_be_spared():
    found = accounts([CPU, GPU, CPU])
    assert dropped(found, droppable=[1, 2]) is None
    assert dropped(found, fewest=2) is None
    assert dropped(accounts([GPU, CPU, (200, 20)]), fewest=2) == (2,)


@given(st.lists(st.floats(0.5, 5), min_size=2, max_size=8))
def test_a_rank_with_no_fixed_cost_and_a_free_link_always_pays(speeds):
    assert dropped(accounts([(0, each) for each in speeds])) is None


@given(st.lists(st.tuples(st.floats(0, 100), st.floats(0.1, 20)), min_size=2, max_size=6), st.floats(0, 50), st.data())
def test_a_verdict_is_a_gain_and_leaves_enough(ranks, exchanging, data):
    found, fewest = accounts(ranks, exchanging), data.draw(st.integers(1, len(ranks)))
    if (verdict := found.best_subset(range(1, len(ranks)), fewest)) and verdict.is_gain:
        staying = [rank for rank in range(len(ranks)) if rank not in verdict.ranks]
        assert staying[0] == 0
        assert len(staying) >= fewest
        assert found.seconds(staying) < 0.98 * found.seconds(range(len(ranks)))


def test_what_was_learned_follows_the_ranks_that_stay():
    state = {"sizes": [10, 60, 30], "costs": ["first", "second", "third"]}
    assert remap_state(state, [2, 1, None]) == {"sizes": [30, 60, 10], "costs": ["third", "second", {"points": []}]}


def test_the_time_that_noise_makes_ranks_wait_counts_against_the_second_rank():
    found = accounts([(10, 1.0), (60, 3.0)])
    planned = found.seconds(range(2))
    assert (dropped(found), dropped(replace(found, measured=planned))) == (None, None)
    assert dropped(replace(found, measured=1.35 * planned)) == (1,)
