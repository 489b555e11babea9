from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from lightning_hetero.data.cutting import Cutter, Uncuttable, join

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Record:
    values: np.ndarray
    source: str


def detection(indices):
    return tuple(torch.full((3, 2, 1 + each), each) for each in indices), tuple(
        {"boxes": torch.ones(each, 4)} for each in indices
    )


def stock(indices):
    return default_collate([(torch.full((2,), each), [each, -each], {"name": f"n{each}"}) for each in indices])


COLLATES = {
    "stock": stock,
    "detection": detection,
    "records": lambda indices: Pair(
        Record(np.array(indices), "disk"), {"ids": [[each] for each in indices], "mask": None}
    ),
    "padded": lambda indices: (torch.tensor([[each] * 4 for each in indices]), torch.tensor(indices)),
}


@pytest.mark.parametrize("name", COLLATES)
@given(
    st.integers(2, 6).flatmap(lambda count: st.tuples(st.just(count), st.integers(0, count - 1), st.integers(1, count)))
)
def test_a_cut_is_what_collating_those_samples_gives(name, case):
    (count, start, length), collate, cutter = case, COLLATES[name], Cutter()
    cutter.look(collate(list(range(7))), [7], name == "stock")
    cut = cutter.look(collate(list(range(count))), [count], name == "stock")
    assert repr(cut(start, min(count, start + length))) == repr(collate(list(range(count))[start : start + length]))


@pytest.mark.parametrize(
    ("batch", "lasting"),
    [
        ([torch.ones(9, 3), torch.ones(3)], True),
        ({"tokens": torch.ones(3, 9), "count": 27}, True),
        ({"graph": object()}, True),
        ({"tokens": torch.ones(3), "texts": ["a", "b"]}, True),
        ({"time_major": torch.ones(3, 3)}, False),
        ({"images": [torch.ones(3, 4, 4)] * 3}, False),
    ],
    ids=["packed", "a total", "opaque", "texts", "square", "three of three"],
)
def test_what_cannot_be_told_is_not_guessed(batch, lasting):
    with pytest.raises(Uncuttable) as caught:
        Cutter().look(batch, [3], stock_collate=False)
    assert caught.value.lasting == lasting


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
