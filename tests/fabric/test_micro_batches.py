import torch
from torch import nn

from lightning_hetero.devices import device_for
from lightning_hetero.fabric.remote.losses import call_each


def test_recomputed_batches_get_the_gradient_of_their_own_dropout_masks():
    model, inputs, gradients = nn.Sequential(nn.Linear(4, 64), nn.Dropout()), torch.randn(4), []
    for recomputes in (False, True):
        torch.manual_seed(0)
        model.zero_grad()
        batches = [inputs.clone() for _ in range(3)]
        outputs = call_each(
            lambda x: model(x.mul_(2)), batches, lambda: None, device_for(torch.device("cpu")), recomputes
        )
        assert not torch.equal(*outputs[:2])
        sum(outputs).sum().backward()
        gradients.append(model[0].weight.grad)
    torch.testing.assert_close(*gradients)
