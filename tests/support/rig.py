"""Builds a scenario's Trainer and loaders, either on real ranks or as the one-process reference."""

import os
import random
import warnings
from contextlib import ExitStack, chdir
from datetime import timedelta
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, DistributedSampler

from lightning_hetero import HeteroStrategy
from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.plan import apportion
from lightning_hetero.elastic.selection import SubsetSelector

SPLITS = {
    "lopsided": {1: [1], 2: [3, 1], 3: [1, 5, 2]},
    "idle first": {1: [1], 2: [0, 1], 3: [0, 3, 1]},
    "equal": {1: [1], 2: [1, 1], 3: [1, 1, 1]},
}


class Rig:
    def __init__(self, size, folder, reference=False, accelerator="cpu", backend=None, devices=None):
        self.size, self.folder, self.reference, self.accelerator = size, folder, reference, accelerator
        self.backend, self.devices, self.ddp, self.stack = backend, devices, False, None

    @property
    def rank(self):
        return 0 if self.reference else int(os.environ.get("LOCAL_RANK", 0))

    def play(self, scenario):
        with ExitStack() as self.stack, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", message="hetero")
            torch.manual_seed(0)
            return scenario(self)

    def under_ddp(self):
        self.ddp = True
        return self

    def move_plans(self):
        self.stack.enter_context(mock.patch.object(Balancer, "_better_sizes", _random_sizes))

    def enter_folder(self):
        self.folder.mkdir(exist_ok=True)
        self.stack.enter_context(chdir(self.folder))

    def trainer(self, split="moving", *, hetero=None, package=L, reviews=False, **options):
        """A quiet Trainer.

        Args:
            split: A list of shares, a name in SPLITS, "measured", or "moving" for a new random plan
                whenever one can start.
            hetero: Further arguments for the strategy.
            reviews: Whether ranks may come to sit out. With a model this small, no second rank pays.
        """
        options = {
            "accelerator": "hetero" if self.devices else self.accelerator,
            "default_root_dir": self.folder,
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "max_epochs": None if "max_steps" in options else 2,
            **options,
        }
        if self.reference:
            return package.Trainer(**options | {"devices": 1})
        if self.ddp:
            options["strategy"] = "ddp"
        if "strategy" not in options:
            shares = split if isinstance(split, list) else SPLITS.get(split, {}).get(self.size)
            arguments = {"shares": shares, "timeout": timedelta(seconds=60), "process_group_backend": self.backend}
            options["strategy"] = HeteroStrategy(**arguments | (hetero or {}))
        if split == "moving":
            self.move_plans()
        if self.stack and not reviews:
            self.stack.enter_context(mock.patch.object(SubsetSelector, "is_due", return_value=False))
        if self.devices:
            return package.Trainer(**{"devices": self.devices, **options})
        if self.accelerator == "cuda":
            # One GPU serves every rank.
            if options["strategy"] == "ddp":
                options["strategy"] = DDPStrategy(process_group_backend="gloo")
            options["strategy"].parallel_devices = [torch.device("cuda", 0)] * self.size
            return package.Trainer(devices=1, **options)
        return package.Trainer(**{"devices": self.size, **options})

    def loader(self, dataset, batch_size, shuffle=False, **options):
        """The loader that a user would write, or the reference's."""
        if not self.reference:
            return DataLoader(dataset, batch_size, shuffle, **options)
        if shuffle:
            options["sampler"] = DistributedSampler(dataset, 1, 0, seed=int(os.environ.get("PL_GLOBAL_SEED", 0)))
        return DataLoader(dataset, batch_size * self.size, **options)


def _random_sizes(balancer):
    rng = random.Random(balancer.step)
    shares = [rng.choice([0, 1, 2, 7]) for _ in balancer.sizes]
    return apportion(balancer.total, shares, balancer.minimum) if any(shares) else None
