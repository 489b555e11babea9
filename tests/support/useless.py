"""A machine with a GPU's stand-in, and a CPU that is too slow to be of use:  useless.py MODEL"""

import copy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torchmetrics

sys.path[0] = str(Path(__file__).parents[1])
from lightning_hetero.elastic import selection  # noqa: E402
from support import standin  # noqa: E402
from support.models import Net, fitted, samples  # noqa: E402
from support.rig import Rig  # noqa: E402


class Slow(Net):
    def __init__(self):
        super().__init__()
        self.indices = torchmetrics.SumMetric()

    def on_train_start(self):
        self.is_slow = self.device.type == "cpu" and self.trainer.strategy.launcher is not None

    def training_step(self, batch):
        time.sleep(0.1 * self.is_slow)
        self.indices.update(batch[2].float())
        return self.loss(batch)

    def on_train_end(self):
        self.total = self.indices.compute().cpu()

    def on_before_optimizer_step(self, _):
        time.sleep(0.2 * self.is_slow)

    def test_step(self, batch):
        self.log("loss", self.loss(batch))


class Whole(Slow):
    """Its loss is not a sum over samples, so each step runs on a whole loader batch."""

    def training_step(self, batch):
        assert self.trainer.world_size == 1 or len(batch[0]) < 32, "a real step ran before the CPU had left"
        return self.loss(batch).sqrt()


class Gathering(Slow):
    def training_step(self, batch):
        rows = [torch.empty_like(batch[0]) for _ in range(self.trainer.world_size)] if dist.is_initialized() else []
        if rows:
            dist.all_gather(rows, batch[0])
        return self.loss(batch) * torch.cat(rows or [batch[0]]).std()

    def validation_step(self, batch):
        self.log("loss", self.loss(batch))


def scenario(rig):
    """The loader's batch stays the global batch, as on the GPU alone."""
    model = globals()[sys.argv[1]]()
    data, held_out = rig.loader(samples(400), 8 if type(model) is Slow else 40, True), rig.loader(samples(9), 2)
    found = [copy.deepcopy(fitted(rig.trainer("measured", reviews=True), model, data, held_out)), model.total]
    again = rig.trainer("measured", max_steps=2)
    found += [fitted(again, model, data), again.test(model, held_out, verbose=False)]
    return found


standin.install(as_a_mac=False, flavour="cuda")
selection._SHORTEST = 0.2
expected = Rig(1, Path("reference"), reference=True).play(scenario)
torch.testing.assert_close(Rig(2, Path.cwd(), devices="auto").play(scenario), expected, rtol=1e-4, atol=1e-4)
print("matches the reference")
