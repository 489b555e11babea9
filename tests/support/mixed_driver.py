"""A driver whose first worker is on a GPU or the stand-in for one:  mixed_driver.py KIND"""

import sys
from pathlib import Path

import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint

sys.path[0] = str(Path(__file__).parents[1])
from support.hardware import Hardware  # noqa: E402
from support.models import Net, fitted, samples  # noqa: E402
from support.rig import Rig  # noqa: E402


class Scored(Net):
    def __init__(self, kind):
        super().__init__()
        self.hardware, self.accuracy = Hardware(kind), torchmetrics.Accuracy("multiclass", num_classes=3)

    def validation_step(self, batch):
        self.last_loss, self.kind = self.loss(batch), self.device.type
        self.accuracy.update(self(batch[0]), batch[1])
        self.log("loss", self.last_loss)


def scenario(rig):
    best, model = ModelCheckpoint(monitor="loss"), Scored("cpu" if rig.reference else KIND)
    trainer = rig.trainer("lopsided", enable_checkpointing=True, callbacks=best, num_sanity_val_steps=0)
    found = [fitted(trainer, model, rig.loader(samples(29), 4), rig.loader(samples(13, 1), 4))]
    assert rig.reference or (model.kind, model.last_loss.device.type) == (KIND, "cpu")
    return [*found, torch.load(best.best_model_path)["state_dict"], best.best_model_score, model.accuracy.compute()]


KIND, sys.ps1 = sys.argv[1], ">>> "
expected = Rig(2, Path("reference"), reference=True).play(scenario)
Hardware(KIND)
torch.testing.assert_close(Rig(2, Path.cwd(), devices=[KIND, "cpu"]).play(scenario), expected, rtol=1e-4, atol=1e-4)
print("matches the reference")
