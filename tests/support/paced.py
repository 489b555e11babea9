"""A user's script, whose fits go on until the test stops them:  train.py FOLDER [OPTIONS AS JSON]

Only `strategy` makes it import this package. Its module `net` is a copy of `support.models` on its own machine.
"""

import json
import socket
import sys
import time
from importlib import import_module
from pathlib import Path

import torch
from net import Net, samples

FOLDER, OPTIONS = Path(sys.argv[1]), json.loads([*sys.argv, "{}"][2])
L = import_module(OPTIONS.get("package", "lightning.pytorch"))


class StepLog(L.Callback):
    """Writes a line for each step. Since it reads `world_size`, no rank sits out."""

    def on_train_batch_start(self, trainer, model, *_):
        with open(FOLDER / f"{socket.gethostname()}.steps", "a") as file:
            print(model.stop, trainer.global_step, trainer.global_rank, trainer.world_size, file=file)


class Paced(L.LightningModule):
    """Training forgets an early mistake, so `witness` does not: it adds up every step's samples, by step."""

    def __init__(self, stop):
        super().__init__()
        self.layers, self.witness, self.stop = Net().layers, torch.nn.Parameter(torch.zeros(())), stop

    def setup(self, stage):
        for name in OPTIONS.get("files", ()) if self.stop else ():
            Path(name).read_text()
        for name in OPTIONS.get("imports", ()) if self.stop else ():
            import_module(name)

    def training_step(self, batch):
        time.sleep(bool(self.stop) * (0.005 * len(batch[0]) + 0.3 * (OPTIONS.get("slow") == socket.gethostname())))
        loss = torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        return loss + self.witness * (batch[2] * (1 + self.global_step % 7)).to(self.witness).sin().mean()

    def validation_step(self, batch):
        self.log("held_out", torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))

    def on_validation_end(self):
        if self.trainer.state.fn == "validate":
            Path(f"validated by rank {self.global_rank}").touch()

    def on_train_epoch_end(self):
        self.trainer.should_stop = bool(self.stop) and (FOLDER / self.stop).exists()

    def on_train_end(self):
        if self.trainer.is_global_zero and self.stop:
            Path("written by rank 0").touch()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


def train(stop, ckpt_path=None, **options):
    """With no ``stop`` file, this is the reference."""
    torch.manual_seed(0)
    bar = [L.callbacks.RichProgressBar()] if OPTIONS.get("rich") and stop else []
    if stop and "strategy" in OPTIONS:
        options["strategy"] = import_module("lightning_hetero").HeteroStrategy(**OPTIONS["strategy"])
    options["callbacks"] = bar + [StepLog()] * bool(stop and "slow" not in OPTIONS)
    options = {"max_epochs": -1, "precision": "64-true"} | OPTIONS.get("trainer", {}) | options
    trainer = L.Trainer(accelerator="cpu", enable_progress_bar=bool(bar), enable_model_summary=False, **options)
    size = OPTIONS.get("batch_size") or 12 // trainer.world_size
    loaders = [torch.utils.data.DataLoader(samples(count), size) for count in (OPTIONS.get("samples", 60), 12)]
    if stop and stop == OPTIONS.get("own_data_until"):
        loaders[0] = list(loaders[0])
    trainer.fit(model := Paced(stop), *loaders, ckpt_path=ckpt_path)
    return trainer, model.state_dict()


if __name__ == "__main__":
    for number in range(OPTIONS.get("fits", 1)):
        trainer, weights = train(f"stop{number}", OPTIONS.get("ckpt_path"))
        if OPTIONS.get("validates"):
            trainer.validate(trainer.lightning_module, torch.utils.data.DataLoader(samples(24), 4))
        if trainer.local_rank == 0:
            torch.save({"weights": weights, "epochs": trainer.current_epoch}, f"result{number}.pt")
        print("fit", number, "has ended on", socket.gethostname())
