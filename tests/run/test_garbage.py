import gc
import sys
import weakref
from unittest import mock

import pytest

from lightning_hetero.base import garbage
from support.models import Net, samples

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 14), reason="Its collector may be incremental.")


class Cycle:
    def __init__(self):
        self.itself = self


def old_garbage():
    """A weak reference to something that only a full collection frees."""
    cycle = Cycle()
    gc.collect(1)
    return weakref.ref(cycle)


def test_ranks_collect_at_the_same_steps_although_only_one_makes_garbage(two_ranks):
    def scenario(rig):
        steps, before, made = [], gc.get_threshold(), []

        class Wasteful(Net):
            def on_train_batch_start(self, *_):
                made.extend(old_garbage() for _ in range(4 * self.global_rank))

        def note(phase, info):
            if (phase, info["generation"]) == ("stop", 2) and trainer.strategy.run:
                steps.append(trainer.global_step)

        trainer = rig.trainer("equal", max_steps=8)
        gc.callbacks.append(note)
        try:
            with mock.patch.object(garbage, "_ALLOCATED_FRACTION", 0):
                trainer.fit(Wasteful(), rig.loader(samples(80), 4))
        finally:
            gc.callbacks.remove(note)
        assert gc.get_threshold() == before
        assert [each() for each in made[:8]] == [None] * 8 * rig.rank
        return steps

    first, second = two_ranks.run(scenario)
    assert first == second
    assert 2 <= len(first) <= 4


def test_python_collects_by_itself_where_no_step_ends():
    schedule = garbage.GarbageSchedule()
    with mock.patch.object(garbage, "_ALLOCATED_FRACTION", 0), schedule.active():
        reference, kept = old_garbage(), []
        while not schedule.is_due:
            kept.append([])
        assert reference() is not None
        kept += [[] for _ in range(len(gc.get_objects()) + 4 * len(kept))]
        assert reference() is None


def test_a_collector_that_the_user_has_turned_off_stays_off():
    schedule = garbage.GarbageSchedule()
    with mock.patch.object(garbage, "_ALLOCATED_FRACTION", 0), schedule.active():
        while not schedule.is_due:
            gc.collect(1)
        gc.disable()
        try:
            assert not schedule.is_due
        finally:
            gc.enable()
