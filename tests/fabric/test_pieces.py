import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_hetero.devices import device_for
from lightning_hetero.fabric.remote import pieces


@given(st.integers(1, 20), st.data())
def test_micro_batches_join_in_the_order_of_the_batch(size, data):
    batch = {"rows": torch.arange(size), "pair": [torch.rand(size, 2)]}
    parts = pieces.interleaved(batch, data.draw(st.integers(1, size)))
    torch.testing.assert_close(pieces.joined(parts, size), batch)


def test_recomputed_pieces_get_the_gradient_of_their_own_dropout_masks():
    model, inputs, gradients = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 64), nn.Dropout()), torch.randn(4), []
    for recomputes in (False, True):
        torch.manual_seed(0)
        model.zero_grad()
        outputs = pieces.call_each(model, [inputs] * 2, lambda: None, device_for(torch.device("cpu")), recomputes)
        assert not torch.equal(*outputs)
        sum(outputs).sum().backward()
        gradients.append(model[1].weight.grad)
    torch.testing.assert_close(*gradients)
