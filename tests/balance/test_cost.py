import math

import pytest

from lightning_hetero.balance.cost import CostModel


def test_a_model_that_is_handed_on_many_times_keeps_only_the_latest_timing_of_each_size():
    state = CostModel().state_dict()
    for size, seconds in [(8, 0.5), *((16, 1 + turn / 100) for turn in range(51))]:
        (model := CostModel()).load_state_dict(state)
        model.observe(size, seconds, noise=0.05, deviations=3)
        state = model.state_dict()
    assert [size for size, _, _ in state["points"]] == [8, 16]
    assert [math.exp(level) for _, level, _ in state["points"]] == pytest.approx([0.5, 1.5])


def test_nor_does_it_grow_when_the_size_changes_each_time():
    state, lengths = CostModel().state_dict(), []
    for turn in range(40):
        (model := CostModel()).load_state_dict(state)
        model.observe(1.2**turn, 1.0, noise=0.05, deviations=3)
        lengths.append(len((state := model.state_dict())["points"]))
    assert lengths[10:] == [lengths[10]] * 30
