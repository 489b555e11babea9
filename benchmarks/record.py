"""The share of run time that keeping the record takes, with the shortest steps. It is far below the noise of a run."""

import sys
import tempfile
import time
from contextlib import ExitStack
from unittest import mock

import lightning as L
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from workloads import WORKLOADS

from lightning_hetero.elastic.selection import SubsetSelector
from lightning_hetero.monitor.clock import StepTimer
from lightning_hetero.monitor.gauge import MemoryGauge
from lightning_hetero.monitor.recorder import RunRecorder

TARGET = 0.01
STEPS = 3000
PARTS = [(RunRecorder, "record"), (RunRecorder, "end_step"), (StepTimer, "loaded"), (MemoryGauge, "read")]


def main():
    spent = []

    def timed(method):
        def call(*args):
            start = time.perf_counter()
            result = method(*args)
            spent.append((start, time.perf_counter()))
            return result

        return call

    build, batch = WORKLOADS["tiny MLP"]
    model, data = build(2 * batch * STEPS)
    with ExitStack() as stack:
        logger = CSVLogger(stack.enter_context(tempfile.TemporaryDirectory()))
        quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        SubsetSelector.is_due = lambda *_: False  # Otherwise the second rank would sit out.
        trainer = L.Trainer(strategy="hetero", accelerator="cpu", devices=2, max_epochs=1, logger=logger, **quiet)
        for owner, name in PARTS:
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        trainer.fit(model, DataLoader(data, batch))
    if trainer.is_global_zero:
        seconds = spent[-1][1] - spent[0][0]
        share = sum(end - start for start, end in spent) / seconds
        verdict = "met" if share < TARGET else "MISSED"
        print(f"The record takes {share:.2%} of steps of {1e3 * seconds / STEPS:.1f} ms. Target, under 1%: {verdict}.")
        sys.exit(0 if share < TARGET else 1)


if __name__ == "__main__":
    main()
