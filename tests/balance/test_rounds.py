from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.balance.rounds import FRAGMENTS, MAX_ROUND_STEPS, RoundLength, fragments_due


@given(st.integers(1, 600))
def test_each_fragment_is_sent_once_in_a_round_at_even_intervals(length):
    due = [fragments_due(step, length) for step in range(1, length + 1)]
    assert [each for own in due for each in own] == list(range(FRAGMENTS))
    steps = [0, *(step for step, own in enumerate(due, 1) for _ in own)]
    gaps = [later - earlier for earlier, later in pairwise(steps)]
    assert (steps[-1], max(gaps) - min(gaps) <= 1) == (length, True)


def run_rounds(length, compute, link, rounds):
    """Return the fraction of each round that is lost to a link which takes ``link`` seconds for all weights."""
    lost = []
    for _ in range(rounds):
        steps = length.steps
        waiting = max(link - steps * compute, 0) if length.takes_local_steps else max(link - compute / 2, 0)
        for step in range(steps):
            own = waiting * (step == 0)
            length.add_step([compute, compute], [own, own], [min(link, compute / 2)] * 2)
        lost.append(waiting / (steps * compute))
        length.review()
    return lost


@given(st.floats(0.01, 3), st.floats(1, 300))
def test_auto_hides_a_slow_link_with_few_more_steps_than_it_takes(compute, ratio):
    length = RoundLength(None)
    lost = run_rounds(length, compute, ratio * compute, 150)
    assert sum(lost[-50:]) / 50 < 0.05
    assert 1 < length.steps <= 1.25 * ratio + FRAGMENTS


@given(st.floats(0.01, 3), st.floats(0, 0.65))
def test_auto_stays_exact_on_a_fast_link(compute, ratio):
    length = RoundLength(None)
    for _ in range(200):
        run_rounds(length, compute, ratio * compute, 1)
        assert length.steps == 1


@pytest.mark.parametrize(("ranks_changed", "steps"), [(False, 2), (True, 1)])
def test_auto_follows_the_link_and_goes_back_to_exact_steps_only_with_other_ranks(ranks_changed, steps):
    length = RoundLength(None)
    run_rounds(length, 0.1, 2, 10)
    run_rounds(length, 0.1, 6, 10)
    assert 56 <= length.steps <= 76
    run_rounds(length, 0.1, 1000, 10)
    assert length.steps == MAX_ROUND_STEPS
    length.may_try_exact = ranks_changed
    run_rounds(length, 0.1, 0.001, 600)
    assert length.steps == steps


def test_a_fixed_length_stays():
    run_rounds(length := RoundLength(7), 0.1, 5, 10)
    assert length.steps == 7
