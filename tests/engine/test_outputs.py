import pytest
import torch

from lightning_hetero.engine.outputs import join


def test_outputs_are_joined():
    outputs = [
        {"pair": (torch.zeros(2, 4), torch.zeros(2)), "mean": torch.tensor(1.0), "correct": 1, "names": ["a", "b"]},
        {"pair": (torch.ones(2, 4), torch.ones(2)), "mean": torch.tensor(2.0), "correct": 2, "names": ["c", "d"]},
    ]
    joined = join(outputs, [2, 2])
    assert [each.shape for each in joined["pair"]] == [(4, 4), (4,)]
    assert (joined["mean"], joined["correct"], joined["names"]) == (1.5, 3, ["a", "b", "c", "d"])
    with pytest.warns(UserWarning, match="a list with an item for each"):
        assert len(join([torch.ones(2, 3), torch.ones(1, 5)], [2, 1])) == 2
