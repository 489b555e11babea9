"""A script in which one rank sits out from step 2, and a fault strikes at step 5:  idling.py FAULT ABSENT STRICKEN

It runs under any launcher. Each rank that comes to the end saves its weights.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader

import lightning_hetero  # noqa: F401

sys.path[0] = str(Path(__file__).parents[1])
from support.absences import scripted  # noqa: E402
from support.models import Counting, fitted, samples  # noqa: E402

FAULT, ABSENT, STRICKEN = sys.argv[1], int(sys.argv[2]), sys.argv[3]
os.environ["HETERO_TIMEOUTS"] = json.dumps({"agreement": 2, "exception_hooks": 4, "grace": 1})


class Idling(Counting):
    def on_train_batch_end(self, *_):
        if self.global_step == 5 and FAULT != "none":
            print("fault fired")
            if FAULT == "Ctrl-C":
                os.killpg(0, signal.SIGINT)
            else:
                os.kill(int(Path(f"pid{STRICKEN}").read_text()), getattr(signal, FAULT))
        time.sleep(0.1 * (self.global_step >= 5 and FAULT != "none"))


callbacks = [OnExceptionCheckpoint("."), ModelCheckpoint("saved", save_last=True)]
options = {"devices": 2} if "RANK" not in os.environ else {}
trainer = L.Trainer(strategy="hetero", accelerator="cpu", max_epochs=2, callbacks=callbacks, **options)
Path(f"pid{(rank := trainer.global_rank)}").write_text(str(os.getpid()))
with scripted(lambda step: {ABSENT} if step >= 2 else set()):
    loader = DataLoader(samples(96 if FAULT == "none" else 9600), 12 // trainer.world_size)
    torch.save(fitted(trainer, Idling(), loader), f"rank{rank}.pt")
