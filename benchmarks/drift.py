"""The share of run time that repairing drift takes, with many weights, small batches and drift every time."""

import sys
import time
from unittest import mock

import lightning as L
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset
from workloads import Classifier

import lightning_hetero  # noqa: F401
from lightning_hetero.elastic.selection import SubsetSelector
from lightning_hetero.parallel import drift

TARGET = 0.01
STEPS = 3 * drift.INTERVAL


def main():
    L.seed_everything(0, verbose=False)
    spent, compare = [], drift.DriftRepair.compare
    model = Classifier(nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)))
    data = TensorDataset(torch.randn(16 * STEPS, 1024), torch.randint(1024, (16 * STEPS,)))
    SubsetSelector.is_due = lambda *_: False  # Otherwise the second rank would sit out.
    trainer = L.Trainer(strategy="hetero", accelerator="cpu", devices=2, max_steps=STEPS, barebones=True)

    def timed(self, optimizers, step, draws):
        for each in (*model.parameters(), *tree_leaves(list(optimizers[0].state.values()))):
            each.data *= 1 + 1e-6 * trainer.global_rank * bool(each.ndim)
        start = time.perf_counter()
        result = compare(self, optimizers, step, draws)
        spent.append((step, start, time.perf_counter()))
        return result

    with mock.patch.object(drift.DriftRepair, "compare", timed):
        trainer.fit(model, DataLoader(data, 8))
    if trainer.is_global_zero:
        # The comparisons of the first interval are more frequent.
        (_, _, begun), *later = [each for each in spent if each[0] >= drift.INTERVAL]
        share = sum(end - start for _, start, end in later) / (later[-1][2] - begun)
        print(
            f"Repairs take {share:.2%} of the run. Target, under {TARGET:.0%}: {'met' if share < TARGET else 'MISSED'}."
        )
        sys.exit(0 if share < TARGET else 1)


if __name__ == "__main__":
    main()
