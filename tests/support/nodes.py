"""A script for any launcher. It names no number of nodes or devices, and each rank saves what it found."""

import json
import os
import socket
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hetero import HeteroStrategy

sys.path[0] = str(Path(__file__).parents[1])
from support.models import Net, fitted, samples  # noqa: E402
from support.rig import Rig  # noqa: E402

GLOBAL_BATCH = 12


class Prepared(Net):
    def prepare_data(self):
        with open("prepared", "a") as file:
            file.write("x")


def train(strategy, epochs, ckpt_path=None):
    torch.manual_seed(0)
    trainer = L.Trainer(
        strategy=strategy,
        accelerator="cpu",
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=ModelCheckpoint("saved", save_last=True, enable_version_counter=False),
    )
    loader = torch.utils.data.DataLoader(samples(53), GLOBAL_BATCH // trainer.world_size, shuffle=True)
    weights = fitted(trainer, Prepared(), loader, ckpt_path=ckpt_path)
    return trainer, {"weights": weights, "backend": torch.distributed.get_backend()}


def reference(folder, epochs):
    def scenario(rig):
        return fitted(rig.trainer(max_epochs=epochs), Net(), rig.loader(samples(53), GLOBAL_BATCH, shuffle=True))

    return Rig(1, folder, reference=True).play(scenario)


if __name__ == "__main__":
    trainer, first = train("hetero", 1)
    shares = [3, 1, 0, 2][: trainer.world_size]
    _, resumed = train(HeteroStrategy(shares=shares, process_group_backend="gloo"), 2, ckpt_path="last")
    numbers = [socket.gethostname(), trainer.node_rank, trainer.local_rank, trainer.num_devices, trainer.num_nodes]
    found = {"runs": [first, resumed], "numbers": numbers, "interface": os.environ["GLOO_SOCKET_IFNAME"]}
    torch.save(found, f"rank{trainer.global_rank}.pt")
    print(json.dumps(numbers))
