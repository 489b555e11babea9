"""One contestant of `unequal_cores.py`: a Lightning script that trains whenever it is told to.

python worker.py ADDRESS STRATEGY CORE [CORE]
"""

import os
import sys

ADDRESS, STRATEGY, *CORES = sys.argv[1:]
RANK = int(os.environ.get("LOCAL_RANK", 0))
# Before torch starts any thread, so that all of them inherit it.
os.sched_setaffinity(0, {int(CORES[RANK])})

import logging  # noqa: E402
import time  # noqa: E402
import warnings  # noqa: E402
from multiprocessing.connection import Client  # noqa: E402

import lightning as L  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402
from workloads import WORKLOADS  # noqa: E402

import lightning_hetero  # noqa: E402, F401


class Stopwatch(L.Callback):
    """Notes when each step ends, and stops at the deadline if there is one."""

    def __init__(self, seconds):
        self.ends, self.seconds = [], seconds

    def on_train_batch_end(self, trainer, *_):
        self.ends.append(time.monotonic())
        if self.seconds and self.ends[-1] - self.ends[0] > self.seconds:
            trainer.should_stop = True


def train(workload, steps, seconds=None):
    """The samples in a step, the time at which each step ended, and the last split."""
    build, batch_size = WORKLOADS[workload]
    model, data = build(steps * batch_size * len(CORES))
    stopwatch = Stopwatch(seconds)
    trainer = L.Trainer(
        strategy=STRATEGY,
        accelerator="cpu",
        devices=len(CORES),
        max_epochs=1,
        callbacks=stopwatch,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(data, batch_size, shuffle=True))
    plan = getattr(trainer.strategy, "plan", None)
    return batch_size * len(CORES), stopwatch.ends, plan and plan.batch_sizes


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # The first fit starts the other rank.
    train(next(iter(WORKLOADS)), 1)
    with Client(ADDRESS) as driver:
        while order := driver.recv():
            driver.send(train(*order))
