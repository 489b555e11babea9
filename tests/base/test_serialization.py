from unittest import mock

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.base import serialization


def sent(value):
    *earlier, last = map(serialization.PayloadReader().feed, serialization.pack(value).chunks())
    assert not any(earlier)
    return serialization.unpacker(last)()


@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from([torch.bfloat16, torch.int64, torch.bool, torch.cfloat]))),
    st.integers(1, 64),
)
def test_tensors_and_arrays_arrive_whatever_the_pieces(shapes, piece):
    tensors = [torch.arange(2 * rows).reshape(rows, 2).to(dtype).T for rows, dtype in shapes]
    with mock.patch.object(serialization, "CHUNK_BYTES", piece):
        torch.testing.assert_close(sent([tensors, np.arange(piece)]), [tensors, np.arange(piece)])


def test_shared_memory_stays_shared_and_can_be_resized():
    weight = torch.nn.Parameter(torch.zeros(4, 3), requires_grad=False)
    weight.note = "kept"
    whole, row, sparse = sent([weight, weight.data[1], torch.eye(2).to_sparse()])
    row += 1
    assert (type(whole), whole.note, whole.requires_grad, whole.sum()) == (torch.nn.Parameter, "kept", False, 3)
    assert torch.equal(sparse.to_dense(), torch.eye(2))
    assert len(row.resize_(100)) == len(weight.data.resize_(100)) == 100
