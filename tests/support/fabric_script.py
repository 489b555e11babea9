"""A Fabric script for one device that never imports the package or calls `launch`:  fabric_script.py [FAULT RANK]"""

import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from lightning.fabric.loggers import CSVLogger
from torch.utils.data import DataLoader

sys.path[0] = str(Path(__file__).parents[1])
from support.models import mlp, samples  # noqa: E402


def main(fault="", rank="0", logger=(), steps=60):
    torch.manual_seed(0)
    fabric, model = L.Fabric(accelerator="cpu", devices=1, loggers=list(logger)), mlp()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    loader = fabric.setup_dataloaders(DataLoader(samples(24 * 60), 24 // fabric.world_size))
    for step, (features, targets, _) in zip(range(steps), loader, strict=False):
        time.sleep(len(features) * 0.002 * (1 + 3 * fabric.global_rank) * (fabric.world_size > 1))
        if step == 12 and fault and int(rank) == fabric.global_rank:
            if fault == "exception":
                raise KeyError("the original cause")
            sys.exit(0) if fault == "exit" else os.kill(os.getpid(), getattr(signal, fault.removesuffix("-idle")))
            time.sleep(60 * fault.endswith("-idle"))
        loss = torch.nn.functional.cross_entropy(model(features), targets.where(targets > 0, -100))
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        fabric.log("loss", fabric.all_reduce(loss.detach()), step)
    return fabric, model


if __name__ == "__main__":
    fabric, model = main(*sys.argv[1:], logger=[CSVLogger("logs")])
    fabric.save("result.pt", {"model": model})
