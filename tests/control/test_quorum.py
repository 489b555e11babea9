from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.control.quorum import CatchUp, Drop, FormGroup, GiveUp, QuorumRequest, QuorumTracker, Restart
from lightning_hetero.launchers.provider import WorkerPlacement
from lightning_hetero.remote.driver.scaler import VacantSlots


def at(completed, **more):
    return QuorumRequest(completed, [b"%d" % completed], **{"is_training": True, "fault": "lost contact"} | more)


def planned(**more):
    return at(7, is_planned=True, fault="", **more)


def decided(tracker, quorum_requests):
    for worker, quorum_request in quorum_requests.items():
        assert tracker.decide() == []
        tracker.check_in(worker, quorum_request)
    return tracker.decide()


@given(st.lists(st.sampled_from([4, 5, None]), min_size=2, max_size=7), st.data())
def test_survivors_form_a_group_only_when_all_have_seen_the_same_exchanges(counts, data):
    """``None`` is lost. A rank that is caught up may be lost before it comes back."""
    tracker, seen = QuorumTracker(range(len(counts)), 1), dict(enumerate(counts))
    due = data.draw(st.permutations(list(seen)))
    while due:
        worker, *due = due
        if seen[worker] is None:
            tracker.remove(worker)
        else:
            tracker.check_in(worker, at(seen[worker]))
        decisions = tracker.decide()
        assert bool(decisions) == (not due)
        if decisions and isinstance(decisions[0], CatchUp):
            assert decisions[0].messages == [b"5"]
            due = decisions[0].workers
            seen |= {each: data.draw(st.sampled_from([5, None])) for each in due}
    survivors = [worker for worker, count in seen.items() if count]
    assert decisions == [FormGroup([]) if survivors else GiveUp("No worker is left.")]
    assert tracker.members == survivors
    assert len({seen[each] for each in survivors}) <= 1


def test_new_workers_join_only_where_all_have_stopped_for_it_and_are_dropped_if_that_fails():
    tracker = QuorumTracker([0, 1], 1)
    tracker.check_in(5, QuorumRequest(is_planned=True))
    assert decided(tracker, {0: planned(admits=True), 1: at(7)}) == [FormGroup([])]
    assert decided(tracker, {0: planned(admits=True), 1: planned(admits=True)}) == [FormGroup([5])]
    decisions = decided(tracker, {0: at(0, fault="other data"), 1: at(0), 5: at(0, is_training=False)})
    assert decisions == [Drop(5, "It could not join: other data"), FormGroup([])]


def test_nobody_retires_if_a_loss_has_left_too_few():
    leaving = planned(retiring=(2,))
    assert decided(QuorumTracker([0, 1, 2], 2), dict.fromkeys([0, 1, 2], leaving)) == [Drop(2, "", True), FormGroup([])]
    (tracker := QuorumTracker([0, 1, 2], 2)).remove(1)
    assert decided(tracker, dict.fromkeys([0, 2], leaving)) == [FormGroup([])]
    assert tracker.members == [0, 2]


def test_a_worker_that_only_the_driver_reaches_is_dropped():
    tracker = QuorumTracker([0, 1, 2], 1)
    assert decided(tracker, {0: at(9), 1: at(9), 2: at(9)}) == [FormGroup([])]
    assert decided(tracker, {0: at(0), 1: at(0), 2: at(0, suspect=2, fault="no route")}) == [
        Drop(2, "no route"),
        FormGroup([]),
    ]


def test_groups_that_keep_failing_with_nobody_lost_are_given_up():
    tracker = QuorumTracker([0, 1], 1)
    kinds = [type(decided(tracker, {0: at(3), 1: at(3)})[0]) for _ in range(4)]
    assert kinds == [FormGroup, FormGroup, FormGroup, GiveUp]


def test_a_step_may_be_given_up_and_repeated_any_number_of_times():
    tracker = QuorumTracker([0, 1], 1)
    assert [decided(tracker, {0: at(3), 1: at(3, repeats_step=True)}) for _ in range(9)] == [[FormGroup([])]] * 9


def test_before_training_the_call_starts_again_unless_too_few_are_left():
    for fewest, expected in ((2, Restart()), (3, GiveUp("Only 2 worker(s) are left, and min_workers is 3."))):
        (tracker := QuorumTracker([0, 1, 2], fewest)).remove(0)
        quorum_requests = {1: at(2, is_training=False), 2: at(0, is_training=False, is_stuck=True)}
        assert decided(tracker, quorum_requests) == [expected]


def test_a_seat_whose_workers_keep_failing_is_tried_ever_more_rarely():
    vacancies, post, pauses = VacantSlots(), WorkerPlacement(0, "node", "host", "", "cpu", {}, {}), []
    with mock.patch("time.monotonic", return_value=0) as clock:
        for failed in (False, True, True, True, False):
            vacancies.add(post, failed)
            start = clock.return_value
            while not vacancies.take(lambda _: True):
                clock.return_value += 1
            pauses.append(clock.return_value - start)
    assert pauses == [0, 1, 3, 7, 0]
