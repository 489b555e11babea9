"""A machine with a GPU's stand-in, and a CPU that is too slow to be of use:  useless.py DEVICES"""

import copy
import os
import sys
import time
from pathlib import Path

import torch
import torchmetrics

sys.path[0] = str(Path(__file__).parents[1])
from lightning_hetero.recovery import retirement  # noqa: E402
from support import standin  # noqa: E402
from support.models import Net, fitted, samples  # noqa: E402
from support.rig import Rig  # noqa: E402


class Slow(Net):
    def __init__(self):
        super().__init__()
        self.indices = torchmetrics.SumMetric()

    def training_step(self, batch):
        time.sleep(0.1 * (self.device.type == "cpu" and self.trainer.world_size > 1))
        self.indices.update(batch[2].float())
        return self.loss(batch)

    def on_train_end(self):
        self.total = self.indices.compute().cpu()

    def test_step(self, batch):
        self.log("loss", self.loss(batch))


def scenario(rig):
    model, data = Slow(), rig.loader(samples(400), 8, True)
    found = [copy.deepcopy(fitted(rig.trainer("measured"), model, data)), model.total]
    # The global batch stays as it was.
    again = rig.trainer("measured", max_steps=2)
    found += [fitted(again, model, data), again.test(model, rig.loader(samples(9), 2), verbose=False)]
    print(f"pid {os.getpid()} ends with {again.world_size} rank(s)")
    return found


standin.install(as_a_mac=False)
retirement._SHORTEST = 0.2
expected = Rig(2, Path("reference"), reference=True).play(scenario)
torch.testing.assert_close(Rig(2, Path.cwd(), devices=sys.argv[1]).play(scenario), expected, rtol=1e-4, atol=1e-4)
print("matches the reference")
