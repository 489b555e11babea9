"""One timed call of a Trainer, as every contestant makes it."""

import gc
import json
import logging
import os
import resource
import time
import warnings
from multiprocessing.connection import Client
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader
from workloads import OPTIMIZERS, WORKLOADS, FullySharded, accuracy

QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)


class Stopwatch(L.Callback):
    """Notes when each step ends. A lone rank may stop after so many ``seconds``, and any run at an accuracy."""

    def __init__(self, seconds, goal):
        self.seconds, self.goal = seconds, goal
        self.ends, self.busy, self.backwards = [], [], []

    def on_train_batch_end(self, trainer, *_):
        self.on_validation_batch_end()
        if self.seconds and len(self.ends) >= 4 and self.ends[-1] - self.ends[0] > self.seconds:
            trainer.should_stop = True

    def on_validation_batch_end(self, *_):
        self.ends.append(time.monotonic())
        self.busy.append(time.process_time())

    def on_validation_end(self, trainer, model):
        if self.goal and trainer.callback_metrics["accuracy"] >= self.goal:
            trainer.should_stop = True


class BackwardStopwatch(Stopwatch):
    """Also times each backward pass. Its hook makes a sharded run keep whole gradients."""

    def on_before_backward(self, *_):
        self.backwards.append(-time.monotonic())

    def on_after_backward(self, *_):
        self.backwards[-1] += time.monotonic()


def run(make_trainer, workload, steps, *, batch=None, samples=None, seconds=None, goal=None, seed=0, **options):
    """Fit, or validate with ``stage="validate"``. Other ``options`` go to ``make_trainer``.

    With ``all_ranks=True`` no rank sits out, for a measurement of what several ranks cost. With
    ``overlaps_weights=False`` a sharded optimizer's step waits for all of the new weights.
    """
    if options.pop("all_ranks", False):
        with mock.patch("lightning_hetero.elastic.selection.SubsetSelector.is_due", lambda *_: False):  # noqa: PT008
            return run(make_trainer, workload, steps, batch=batch, samples=samples, **options)
    if not options.pop("overlaps_weights", True):
        with mock.patch("lightning_hetero.parallel.sharding.broadcasts._OVERLAPPED_BYTES", 0):
            return run(make_trainer, workload, steps, batch=batch, samples=samples, **options)
    stage, optimizer = options.pop("stage", "fit"), options.pop("optimizer", None)
    stopwatch = (BackwardStopwatch if options.pop("times_backward", False) else Stopwatch)(seconds, goal)
    trainer = make_trainer(max_steps=steps, callbacks=[stopwatch], num_sanity_val_steps=0, **QUIET, **options)
    build, usual = WORKLOADS[workload]
    batch = batch or usual
    L.seed_everything(seed, verbose=False)
    model, data, *held_out = build(samples or steps * batch * trainer.world_size)
    if isinstance(trainer.strategy, ModelParallelStrategy):
        model.__class__ = FullySharded
    if optimizer:
        model.make_optimizer = OPTIMIZERS[optimizer]
    loaders = [
        DataLoader(data, batch, shuffle=stage == "fit", drop_last=True, collate_fn=getattr(data, "collate", None))
    ]
    loaders += [DataLoader(held_out[0], batch)] if goal or "val_check_interval" in options else []
    before = _trained(model) if workload == "LoRA" else None
    started = time.monotonic()
    getattr(trainer, stage)(model, *loaders, **({} if stage == "fit" else {"verbose": False}))
    plan = getattr(trainer.strategy, "plan", None)
    return {
        "batch": batch * trainer.world_size,
        "ends": stopwatch.ends,
        "busy": stopwatch.busy,
        "backwards": stopwatch.backwards,
        "seconds": time.monotonic() - started,
        "split": plan and plan.batch_sizes,
        "accuracy": accuracy(model, held_out[0]) if held_out and len(loaders) == 1 else None,
        "scores": [(moment - started, loss) for moment, loss in getattr(model, "scores", ())],
        "moved": None if before is None else (_trained(model) - before).tolist(),
        "peak bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def run_fabric(make_fabric, workload, steps):
    """Train in a hand-written loop, and return the entries of `run` that `harness.speed` needs."""
    (fabric := make_fabric()).launch()
    build, batch = WORKLOADS[workload]
    L.seed_everything(0, verbose=False)
    module, data, *_ = build(steps * batch * fabric.world_size)
    model, optimizer = fabric.setup(module.net, module.configure_optimizers())
    ends = []
    for inputs, targets in fabric.setup_dataloaders(DataLoader(data, batch, shuffle=True)):
        fabric.backward(torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten()))
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.monotonic())
    return {"batch": batch * fabric.world_size, "ends": ends}


def _trained(model):
    return torch.cat([each.detach().flatten() for each in model.parameters() if each.requires_grad])


def serve(address, number, make_trainer, measure=run, threads=1, first_fit=run):
    """Run what the `harness.Contestant` at ``address`` asks for. It orders its ranks by ``number``."""
    torch.set_num_threads(threads)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    # The first fit starts the other rank.
    first = first_fit(make_trainer, **json.loads(os.environ["FIRST_FIT"]))
    with Client(address) as driver:
        driver.send((number, first))
        while order := driver.recv():
            result = measure(make_trainer, **order)
            # A Trainer is in a cycle with its model, and several contestants' old ones would fill the machine.
            gc.collect()
            driver.send(result)
