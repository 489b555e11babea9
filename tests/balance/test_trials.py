import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.balance.trials import Proposal, TrialSchedule

SLOW, CHANGE = frozenset({1}), 1.0


def simulate(seconds, predicted, hoped, duration=3000, noise=0.0, seed=0):
    """Return the speed over that of the best subset at each moment, and the times and results of the changes.

    Args:
        seconds: Gives a step's seconds with both ranks and without the second, by the time.
    """
    schedule, rng, now, steps, possible, changes = TrialSchedule(), random.Random(seed), 0.0, 0.0, 0.0, []
    while now < duration:
        absent, times = schedule.absent, seconds(now)
        step = times[bool(absent)] * rng.lognormvariate(0, noise)
        elapsed = max(1.0, 4 * step)
        schedule.add_interval(step)
        if schedule.is_trying:
            schedule.conclude()
        else:
            proposal = None if absent else Proposal(SLOW, predicted(*times), hoped(*times))
            schedule.consider(proposal, elapsed, CHANGE, 1, [(duration - now) / step] * 2)
        spent = elapsed + CHANGE / 2 * (schedule.absent != absent)
        now, steps, possible = now + spent, steps + elapsed / times[bool(absent)], possible + spent / min(times)
        if schedule.absent != absent:
            schedule.clear_intervals()
            changes.append((now, bool(schedule.absent)))
    return steps / possible, changes


def exactly(with_it, without):
    return without / with_it


@given(st.floats(0.002, 0.5), st.floats(0.05, 1.3), st.floats(0.9, 1.1), st.integers(0, 9))
def test_a_long_run_is_within_two_percent_of_the_best_arrangement_though_the_prediction_errs(step, ratio, error, seed):
    times = (step / ratio, step) if ratio < 1 else (step, step * ratio)
    speed, _ = simulate(lambda _: times, lambda *_: ratio * error, lambda *_: ratio * error * 0.88, 8000, 0.01, seed)
    assert speed > 0.98


def test_a_sure_gain_is_taken_within_seconds():
    _, changes = simulate(lambda _: (0.2, 0.02), exactly, exactly, duration=100)
    assert [(when < 4, is_out) for when, is_out in changes] == [(True, True)]


def test_a_brief_load_is_ignored():
    assert simulate(lambda now: (0.3 if 10 < now < 12 else 0.1, 0.2), exactly, exactly, duration=100)[1] == []


def test_no_trial_starts_that_cannot_pay_before_the_run_ends():
    assert simulate(lambda _: (0.1, 0.09), exactly, exactly, duration=18)[1] == []


def test_a_hope_that_has_failed_is_tried_ever_more_rarely():
    _, changes = simulate(lambda _: (0.1, 0.12), lambda *_: 0.8, lambda *_: 0.7)
    starts = [when for when, is_out in changes if is_out]
    assert (starts[0] < 10, starts[1] > 200, len(starts) <= 6, changes[-1][1]) == (True, True, True, False)


@pytest.mark.parametrize(
    ("later", "within"), [((0.05, 0.1), 800), ((0.15, 0.6), 30)], ids=["it is faster", "the other is slower"]
)
def test_a_rank_comes_back_when_the_speeds_change(later, within):
    _, changes = simulate(lambda now: (0.3, 0.1) if now < 50 else later, exactly, exactly)
    when, _ = next(each for each in changes if not each[1])
    assert 50 < when < 50 + within
    assert not changes[-1][1]


def test_cheap_trials_that_keep_failing_do_not_put_off_the_return_for_ever():
    schedule, further = TrialSchedule(), Proposal(frozenset({1, 2}), 1.0, 0.9)
    schedule.add_interval(5.0)
    schedule.reset(SLOW)
    for _ in range(20_000):
        schedule.clear_intervals()
        schedule.add_interval(0.1 if schedule.absent == SLOW else 0.2)
        if schedule.is_trying:
            schedule.conclude()
        elif (started := schedule.consider(further, 1.0, CHANGE, 1, (1e9, 1e9))) and not started.absent:
            return
    pytest.fail("The ranks were never called back.")


def test_a_sure_gain_is_taken_though_noise_keeps_changing_which_of_two_equal_ranks_is_proposed():
    schedule = TrialSchedule()
    schedule.add_interval(4.0)
    proposals = [Proposal(frozenset({review % 2}), 0.04, 0.03) for review in range(2)]
    assert [schedule.consider(each, 8.0, 8.0, 1, (400, 400)) for each in proposals] == [None, proposals[1]]
