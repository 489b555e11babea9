"""A driver whose first worker is on a GPU or the stand-in for one:  mixed_driver.py KIND"""

import sys
from pathlib import Path

import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint

sys.path[0] = str(Path(__file__).parents[1])
from support.models import Net, fitted, samples  # noqa: E402
from support.rig import Rig  # noqa: E402


class Hardware:
    """Installs the stand-in where it is unpickled."""

    def __reduce__(self):
        return install, ()


def install():
    if KIND == "standin" and not hasattr(torch.backends, KIND):
        from support import standin

        standin.install(as_a_mac=False)
    return Hardware()


class Scored(Net):
    def __init__(self):
        super().__init__()
        self.hardware, self.accuracy = Hardware(), torchmetrics.Accuracy("multiclass", num_classes=3)

    def validation_step(self, batch):
        self.last_loss, self.kind = self.loss(batch), self.device.type
        self.accuracy.update(self(batch[0]), batch[1])
        self.log("loss", self.last_loss)


def scenario(rig):
    best, model = ModelCheckpoint(monitor="loss"), Scored()
    trainer = rig.trainer("lopsided", enable_checkpointing=True, callbacks=best, num_sanity_val_steps=0)
    found = [fitted(trainer, model, rig.loader(samples(29), 4), rig.loader(samples(13, 1), 4))]
    assert rig.reference or (model.kind, model.last_loss.device.type) == (KIND, "cpu")
    return [*found, torch.load(best.best_model_path)["state_dict"], best.best_model_score, model.accuracy.compute()]


KIND, sys.ps1 = sys.argv[1], ">>> "
expected = Rig(2, Path("reference"), reference=True).play(scenario)
install()
torch.testing.assert_close(Rig(2, Path.cwd(), devices=[KIND, "cpu"]).play(scenario), expected, rtol=1e-4, atol=1e-4)
print("matches the reference")
