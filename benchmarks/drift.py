"""The share of run time that repairing drift takes, with many weights, small batches and drift every time."""

import sys
import time
from unittest import mock

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import Classifier

import lightning_hetero  # noqa: F401
from lightning_hetero.sync import drift

TARGET = 0.01
STEPS = 3 * drift.INTERVAL


def main():
    repairs, repair = [], drift.Drift.repair
    model = Classifier(nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)))
    data = TensorDataset(torch.randn(16 * STEPS, 1024), torch.randint(1024, (16 * STEPS,)))
    trainer = L.Trainer(strategy="hetero", accelerator="cpu", devices=2, max_steps=STEPS, barebones=True)

    def timed(self, optimizers):
        model.net[0].bias.data += 1e-6 * trainer.global_rank
        start = time.perf_counter()
        repair(self, optimizers)
        repairs.append((start, time.perf_counter()))

    with mock.patch.object(drift.Drift, "repair", timed):
        trainer.fit(model, DataLoader(data, 8))
    if trainer.is_global_zero:
        # From the end of the first repair to the end of the third.
        share = sum(end - start for start, end in repairs[1:3]) / (repairs[2][1] - repairs[0][1])
        print(
            f"Repairs take {share:.2%} of the run. Target, under {TARGET:.0%}: {'met' if share < TARGET else 'MISSED'}."
        )
        sys.exit(0 if share < TARGET else 1)


if __name__ == "__main__":
    main()
