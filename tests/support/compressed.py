"""Models with a matrix that is large enough for PowerSGD."""

import torch
from torch import nn

from support.models import CLASSES, FEATURES, Net

POWERSGD = {"compression": "powersgd"}
WIDTH, RATE = 128, 0.1


class Wide(Net):
    def __init__(self):
        super().__init__()
        hidden = [nn.Linear(FEATURES, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()]
        self.layers = nn.Sequential(*hidden, nn.Linear(WIDTH, CLASSES))


class Linear(Net):
    """Its gradients do not depend on its weights. So what has been sent and what remains add up to the reference."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("spread", 3 * torch.randn(2, FEATURES, WIDTH))

    def training_step(self, batch, batch_idx):
        inputs, slopes = (torch.sin(batch[0] @ each) for each in self.spread)
        # The ranks' weights are then known only after backward.
        return {"loss": (self.layers(inputs) * slopes).sum(1).mean(), "loss_weight": 3 * len(inputs)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=RATE)


def with_remainders(rig, trainer):
    """The weights of a `Linear`, once it has also taken what its checkpoint holds as unsent."""
    trainer.save_checkpoint(path := rig.folder / "remainders.ckpt")
    saved = torch.load(path, map_location="cpu")
    trainer.strategy.barrier()
    weights, state = dict(saved["state_dict"]), saved.get("hetero", {}).get("powersgd")
    if state:
        remainder = state["remainders"]["layers.weight"]
        assert remainder.abs().mean() > 0.01, "nothing was left out, so the comparison would prove nothing"
        weights["layers.weight"] = weights["layers.weight"] - RATE * remainder
    return weights
