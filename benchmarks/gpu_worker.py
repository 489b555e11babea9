"""A contestant of gpu.py:  python gpu_worker.py CASE DEVICE ADDRESS"""

import gc
import os
import sys
import time

import lightning as L
import timed
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from workloads import WORKLOADS

from lightning_hetero import HeteroStrategy
from lightning_hetero.devices import choice

CASE, DEVICE, ADDRESS = sys.argv[1:]
RANK = int(os.environ.get("LOCAL_RANK", 0))
SECONDS, FEWEST_STEPS = 3, 3


class Window(L.Callback):
    """Times `SECONDS` of training after ``warm_up`` seconds, and ends the fit.

    Args:
        patience: The warm-up goes on for up to so many seconds in all, while there is a second rank.
    """

    def __init__(self, warm_up, patience):
        self.warm_up, self.patience = warm_up, patience
        self.first = self.opened = self.speed = None
        self.steps, self.samples, self.alone_after = 0, 0, float("inf")

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        if RANK == 0 and self.speed is None:
            plan = getattr(trainer.strategy, "plan", None)
            sizes = plan.batch_sizes if plan else [len(batch[0])] * (1 + (CASE == "shared ddp"))
            self._note(sum(sizes), len(sizes))
        trainer.should_stop |= self.agreed(self.speed is not None)

    def agreed(self, stop):
        return stop

    def _note(self, samples, ranks):
        now = time.monotonic()
        self.first = self.first or now
        self.steps, self.samples = self.steps + 1, self.samples + samples
        if ranks == 1:
            self.alone_after = min(self.alone_after, now - self.first)
        if self.steps < FEWEST_STEPS:
            return
        if self.opened is None:
            if now - self.first >= max(self.warm_up, min(self.patience, self.alone_after + self.warm_up)):
                self.opened, self.steps, self.samples = _drained(), 0, 0
        elif now - self.opened >= SECONDS:
            self.speed = self.samples / (_drained() - self.opened)


class DdpWindow(Window):
    """Under "ddp", every rank must decide alike by itself. In `Window`, a collective would keep a CPU in the run."""

    def agreed(self, stop):
        torch.distributed.broadcast(flag := torch.tensor(int(stop)), 0)
        return bool(flag)


def _drained():
    """The time at which the GPU has finished all that it was given."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.monotonic()


def make_trainer(**options):
    if CASE == "with a CPU":
        return L.Trainer(strategy="hetero", accelerator="hetero", **options)
    if CASE == "shared hetero":
        strategy = HeteroStrategy(process_group_backend="gloo")
    elif CASE == "shared ddp":
        strategy = DDPStrategy(process_group_backend="gloo", cluster_environment=LightningEnvironment())
    else:
        return L.Trainer(strategy="auto" if CASE == "plain" else "hetero", accelerator=DEVICE, devices=1, **options)
    # Lightning refuses to name one GPU twice in `devices`.
    strategy.parallel_devices = [torch.device("cuda:0" if DEVICE == "cuda" else "cpu")] * 2
    return L.Trainer(strategy=strategy, accelerator=DEVICE, devices=1, **options)


def fit(window, workload, parts, delay, **options):
    build, batch = WORKLOADS[workload]
    L.seed_everything(0, verbose=False)
    model, data = build(1 << 18)
    if delay and RANK:
        model.net.register_forward_pre_hook(lambda _, inputs: time.sleep(delay * len(inputs[0])))
    trainer = make_trainer(callbacks=[window], max_epochs=-1, **timed.QUIET, **options)
    trainer.fit(model, DataLoader(data, batch // parts, shuffle=True, drop_last=True, pin_memory=DEVICE == "cuda"))


def measure(_, workload, steps, precision, parts=1, delay=0, warm_up=2, patience=0):
    """Rank 0's figures. The loader's batch is one of ``parts``, and rank 1 sleeps for ``delay`` on each sample."""
    window = (DdpWindow if CASE == "shared ddp" else Window)(warm_up, patience)
    fit(window, workload, parts, delay, max_steps=steps, precision=precision)
    # The other contestants need the GPU's memory.
    gc.collect()
    torch.cuda.empty_cache()
    return {"speed": window.speed, "alone_after": window.alone_after}


if __name__ == "__main__":
    if DEVICE == "cpu":
        choice.present = lambda: [torch.device("cpu")] * 2
    timed.serve(ADDRESS, RANK, make_trainer, measure, torch.get_num_threads())
