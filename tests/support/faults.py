"""Faults that strike a driver's workers at a named rank and step, and a model with every kind of state to lose."""

import copy
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import lightning as L
import numpy as np
import torch
import torchmetrics
from torch import nn

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.base.state import StateRegistry
from lightning_hetero.comm.bridge import mesh
from lightning_hetero.comm.channel import Channel
from lightning_hetero.comm.errors import PeerLost
from lightning_hetero.comm.world import World
from lightning_hetero.elastic.selection import SubsetSelector
from lightning_hetero.lightning.recovery.manager import RecoveryManager
from lightning_hetero.lightning.remote import proxies
from lightning_hetero.lightning.remote.trainer_call import TrainerCall
from lightning_hetero.lightning.run.run import Run
from lightning_hetero.parallel.local.sync import LocalSteps
from lightning_hetero.parallel.sharding.broadcasts import WeightBroadcasts
from lightning_hetero.parallel.sharding.in_flight import WeightsInFlight
from support.models import CLASSES, Net


class Fault(NamedTuple):
    where: str
    rank: int
    step: int
    """It strikes at the first chance with at least this ``global_step``."""
    how: str = "SIGKILL"
    """A signal's name, or a shell command."""


class Faults(L.Callback):
    """Each fires once, and leaves a file that holds the time. Keep it first among the callbacks.

    Args:
        whole_again: For a step, the number of ranks. From that step on, training waits for them to have started.
    """

    def __init__(self, folder, *faults, whole_again=None):
        self.folder, self.faults, self.whole_again = str(folder), faults, tuple((whole_again or {}).items())
        self.sizes = []

    def fired(self):
        return [self._mark(fault).exists() for fault in self.faults]

    def timeouts(self):
        """What a worker has waited for until its time ran out."""
        return [each.read_text() for each in Path(self.folder).glob("timeout")]

    def has(self, trainer, where):
        return any((each.where, each.step) == (where, trainer.global_step) for each in self.faults)

    def strike(self, trainer, where, before=None):
        for fault in self.faults:
            due = (fault.where, fault.rank) == (where, trainer.global_rank) and trainer.global_step >= fault.step
            is_member = where == "joining" or not trainer.strategy.is_joining
            if due and is_member and trainer.strategy.has_driver and not self._mark(fault).exists():
                self._mark(fault).write_text(str(time.time()))
                if before:
                    before()
                if fault.how.startswith("SIG"):
                    os.kill(os.getpid(), getattr(signal, fault.how))
                else:
                    subprocess.run(fault.how, shell=True, check=True)

    def setup(self, trainer, model, stage):
        if getattr(trainer.strategy, "has_driver", False):
            _TARGET[:] = [self, trainer]
            _install()
        else:
            self.faults = ()

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.sizes.append(trainer.world_size)
        if batch_idx % trainer.accumulate_grad_batches:
            self.strike(trainer, "accumulation")
        wanted = [size for step, size in self.whole_again if step <= trainer.global_step < step + 6]
        if self.faults and wanted and trainer.world_size < wanted[-1]:
            deadline = time.monotonic() + 90
            while not trainer.strategy.run.membership.has_arrivals:
                assert time.monotonic() < deadline, "no worker arrived"
                time.sleep(0.02)

    def on_before_zero_grad(self, trainer, *_):
        self.strike(trainer, "forward")

    def on_before_optimizer_step(self, trainer, *_):
        self.strike(trainer, "optimizer")

    def on_validation_batch_end(self, trainer, model, outputs, batch, batch_idx):
        if batch_idx:
            self.strike(trainer, "validation")

    def on_train_epoch_end(self, trainer, model):
        self.strike(trainer, "epoch end")

    def on_test_end(self, trainer, model):
        self.strike(trainer, "test end")

    def _mark(self, fault):
        return Path(self.folder, f"fired-{fault.where}-{fault.rank}-{fault.step}")


_TARGET = []


def _install():
    """Places that no hook reaches."""

    def before(owner, name, strike):
        if not hasattr(stock := getattr(owner, name), "is_stricken"):

            def stricken(self, *args, **kwargs):
                strike(self, *args)
                return stock(self, *args, **kwargs)

            stricken.is_stricken = True
            setattr(owner, name, stricken)

    def at(where):
        return lambda *_: _TARGET[0].strike(_TARGET[1], where)

    def half_a_commit(channel, purpose, value):
        def tell_one():
            # Of two survivors, one then sees the step agreed on, and the other does not.
            send, first = mesh._try_send, next(iter(channel._transport._mesh._links.values()))
            mesh._try_send = lambda link, *message: link is not first or send(link, *message)
            channel.post(purpose, value).result()
            time.sleep(0.2)

        if purpose == "agreeing that the work counts":
            _TARGET[0].strike(_TARGET[1], "commit", tell_one)

    def hold_back_weights(broadcasts, *_):
        faults, trainer = _TARGET
        if Fault("weights in flight", trainer.global_rank, trainer.global_step) in faults.faults:
            broadcasts._world._all_ranks._queue.submit(lambda: time.sleep(5), True)

    def check_recoverable(in_flight):
        run = _TARGET[1].strategy.run
        is_abandoning = sys._getframe(2).f_code.co_name == "abandon"
        assert is_abandoning or run.commits.has_uncommitted_work, "a loss during this wait could not be survived"

    def half_a_fragment(sync):
        # Of two survivors, one then applies the sum, and the other does not.
        faults, trainer = _TARGET
        if faults.has(trainer, "fragment") and trainer.world_size == 3 and sync._pending.is_outer_step:
            sync._pending.wait()
            faults.strike(trainer, "fragment", lambda: time.sleep(0.5))
            if trainer.global_rank == 2:
                sync._pending.flat.fill_(torch.nan)
                raise PeerLost("The connection has ended.")

    # With a model this small, no second rank pays.
    SubsetSelector.is_due = lambda *_: _TARGET[0].has(_TARGET[1], "review")
    before(SubsetSelector, "_agreed", at("review"))
    before(TrainerCall, "outcome", at("outcome"))
    before(RecoveryManager, "on_validated", at("validation end"))
    before(RecoveryManager, "on_gradients", at("commit pending"))
    before(World, "finish", at("reduction"))
    before(World, "start_broadcast", at("sending weights"))
    before(WeightBroadcasts, "send", hold_back_weights)
    before(WeightsInFlight, "guard", lambda _, unfinished: unfinished and at("weights in flight")())
    before(WeightsInFlight, "_finish_first", check_recoverable)
    before(LocalSteps, "_finish_sum", half_a_fragment)
    before(World, "send", at("sending state"))
    before(Channel, "exchange", half_a_commit)
    before(proxies._Upload, "close", lambda upload: (upload.flush(), at("checkpoint")()))
    before(Run, "_connect", at("connecting"))
    before(mesh.Link, "connect", at("dialling"))
    before(PeerTimeout, "__init__", lambda _, text: Path(_TARGET[0].folder, "timeout").write_text(text))
    before(StateRegistry, "on_ranks_changed", lambda _, is_new: at("joining" if is_new else "recovery")())


class Meter:
    steps = 0


class Stateful(Net):
    """Its result depends on every kind of state that no checkpoint holds."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d(8))
        self.count, self.meter, self.scale, self.criterion = 0, Meter(), np.float64(1), nn.CrossEntropyLoss()
        self.register_buffer("calls", torch.zeros(()))
        self.layers[0].register_buffer("unsaved", torch.ones(()), persistent=False)
        self.teacher = copy.deepcopy(self.layers[0]).requires_grad_(False)
        self.train_accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        self.accuracy = self.train_accuracy.clone()
        self.validated = torchmetrics.SumMetric()

    def on_train_epoch_start(self):
        self.scale = np.exp(-self.current_epoch / 4)
        if self.current_epoch == 1:
            self.criterion = nn.MultiMarginLoss()

    def training_step(self, batch):
        self.count += 1
        self.meter.steps += 1
        self.calls += 1
        self.layers[0].unsaved *= 0.99
        logits = self(batch[0])
        loss = self.criterion(logits, batch[1])
        self.train_accuracy.update(logits, batch[1])
        self.log("loss", loss, on_epoch=True)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        return loss * self.scale * self.layers[0].unsaved.item() * (1 + (self.count + self.meter.steps) / 200)

    def on_before_zero_grad(self, optimizer):
        self.teacher.weight.lerp_(self.layers[0].weight.detach(), 0.3)

    def on_validation_epoch_end(self):
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self.optimizers().param_groups[0]["lr"] *= 0.8

    def validation_step(self, batch):
        self.accuracy.update(self(batch[0]), batch[1])
        self.validated.update(batch[2] + 1)
        self.log_dict({"held_out": self.loss(batch), "accuracy": self.accuracy, "validated": self.validated})

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Average(L.Callback):
    """It saves nothing in a checkpoint, and would show a hook that ran twice or never."""

    def on_train_start(self, trainer, model):
        self.weight = model.layers[0].weight.detach().clone()

    def on_train_batch_end(self, trainer, model, *_):
        self.weight.lerp_(model.layers[0].weight.detach(), 0.2)
