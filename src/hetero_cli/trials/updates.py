"""This module makes a script take a few updates without noise, keeps a sample of their values, and ends the script."""

import atexit
import math
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from hetero_cli.trials import overlay, quiet, running
from hetero_cli.trials.noise import NoiseRemover
from lightning_hetero import fabric
from lightning_hetero.comm.world import World
from lightning_hetero.control import network
from lightning_hetero.data.splitter import BatchSplitter, SplitMethod
from lightning_hetero.elastic.membership import Membership
from lightning_hetero.elastic.selection import SubsetSelector
from lightning_hetero.engine.planning import SplitterFactory
from lightning_hetero.fabric import losses
from lightning_hetero.monitor.table import RankLabel

UPDATES = 5
_SAMPLED, _LEAST_OF_A_TENSOR = 20_000, 8  # About this many elements of an optimizer's parameters are compared.
_FABRIC_EQUAL_STEPS = 2

Result = dict[str, Any]


class UpdateRecorder:
    """Keeps some elements of the gradients and of the weights' change, at every step of any optimizer."""

    def __init__(self, trial: dict[str, Any]) -> None:
        self.updates: list[dict[str, list[list[float]]]] = []
        """For each update and parameter, the sampled gradient, weights, and change in the weights since the start."""
        self.modules: list[nn.Module] = []
        self.on_update: Callable[[], None] = lambda: None
        self.noise, self._starts = NoiseRemover(trial["uniform"]), dict[Tensor, Tensor]()
        self._is_16_bit = False
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        _force_unequal_split(trial)

    def result(self, world: World | None, precision: str) -> Result:
        """Return the updates of all ranks of ``world``, which blocks, or without one those of this process."""
        everyone = world.channel.exchange("ending a trial", self.updates) if world else [self.updates]
        return {"updates": everyone, "is_16_bit": self._is_16_bit or "16" in precision}

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        for parameter, stride in _strides(optimizer):
            self._starts.setdefault(parameter, _sample(parameter, stride))

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        names: dict[Tensor, str] = {each: name for name, each in nn.ModuleList(self.modules).named_parameters()}
        update = {}
        for number, (parameter, stride) in enumerate(_strides(optimizer)):
            if parameter.requires_grad:
                weights = _sample(parameter, stride)
                gradient = torch.zeros_like(weights) if parameter.grad is None else _sample(parameter.grad, stride)
                name = names.get(parameter, f"0.parameter {number}").removeprefix("0.")
                update[name] = torch.stack([gradient, weights, weights - self._starts.get(parameter, weights)]).tolist()
                self._is_16_bit |= parameter.element_size() < 4
        self.updates.append(update)
        self.noise.end_update()
        self.on_update()


class UpdateCallback(quiet.QuietCallback):
    """This ``Callback`` mixin records a fit's first updates, and then raises `TrialFinished`."""

    def __init__(self, trial: dict[str, Any]) -> None:
        super().__init__(trial["folder"])
        self._trial = trial

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        super().setup(trainer)
        # A Ray worker has not run the script.
        self._recorder = _recorders[0] if _recorders else UpdateRecorder(self._trial)

    def on_train_start(self, trainer: Any, module: nn.Module) -> None:
        self._recorder.modules, self._recorder.updates = [module], []
        self._recorder.noise.start()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if len(self._recorder.updates) >= UPDATES:
            self.on_train_end(trainer)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        run = getattr(trainer.strategy, "run", None)
        result = self._recorder.result(run and run.world, str(trainer.precision))
        if run:
            steps, batch = run.loops["train"].steps, run.loading.global_batch
            splitter, settings = steps.cursors[0].splitter, trainer.strategy.settings
            # Naming a global batch would have a loader of single samples collate several.
            is_single = batch.loader_batch_size == 1 and not (settings.global_batch_size or settings.shares)
            result |= _describe(run.display.labels, run.display.reference, run.display.said, splitter)
            result["global_batch_size"] = None if is_single or steps.sources[0].is_unbatched else batch.size
            result["loader_batches"] = batch.size if result["global_batch_size"] is None else None
        raise running.TrialFinished(result)


_recorders: list[UpdateRecorder] = []


def prepare_script(trial: dict[str, Any]) -> None:
    """Seed a script that may not do so itself, and start recording. Call this before the script draws anything."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    _recorders.append(UpdateRecorder(trial))
    if size := trial.get("ddp_ranks"):
        # Lightning's own rendezvous would listen on every address.
        os.environ.update(network.settings_for(network.LOOPBACK))
        store = dist.FileStore(os.path.join(trial["folder"], "store"), size)
        dist.init_process_group("gloo", store=store, rank=int(os.environ["LOCAL_RANK"]), world_size=size)


def trainer_arguments(given: dict[str, Any], trainer: Any, trial: dict[str, Any]) -> dict[str, Any]:
    arguments = quiet.trainer_arguments(given, trainer, trial, UpdateCallback, (trial,))
    return arguments | {"sync_batchnorm": False} | _strategy_arguments(arguments["strategy"], trial)


def fabric_arguments(given: dict[str, Any], owner: Any, trial: dict[str, Any]) -> dict[str, Any]:
    strategy = (
        given["strategy"] if isinstance(given.get("strategy"), fabric.HeteroStrategy) else fabric.HeteroStrategy()
    )
    quiet.drop_per_rank_limits(strategy)
    if trial.get("is_reference"):
        strategy.settings = replace(strategy.settings, max_batch_size=None)
    return {"loggers": quiet.dummy_logger(owner, trial["folder"]), **_strategy_arguments(strategy, trial)}


def follow_fabric(owner: Any, trial: dict[str, Any]) -> None:
    """Record the updates of a hand-written loop, and end the process after the last."""
    (recorder,), strategy, setup_module = _recorders, owner.strategy, owner.strategy.setup_module
    run = (lambda: strategy.run) if isinstance(strategy, fabric.HeteroStrategy) else lambda: None

    def set_up(module: nn.Module) -> Any:
        overlay.protect(trial["folder"]).redirects_new_files = True
        recorder.modules.append(module)
        # Other models may still draw their weights, until the loop starts.
        recorder.noise.on_fetch = recorder.noise.start
        module.register_forward_pre_hook(lambda *_: recorder.noise.start())
        return setup_module(module)

    def save() -> None:
        if ours := run():
            with ours.in_strategy():
                result = recorder.result(ours.world, strategy.precision.precision)
            reporter, splitter = ours.reporter, ours.steps.splitter
            result |= _describe(reporter.labels, reporter.reference, reporter.said, splitter)
            result |= {"global_batch_size": ours.steps.global_batch_size, "loader_batches": None}
        else:
            result = recorder.result(None, strategy.precision.precision)
        running.save(result, trial["folder"])

    def on_update() -> None:
        if len(recorder.updates) == 1:
            atexit.register(save)  # The script may end sooner.
        if len(recorder.updates) == UPDATES:
            running.exit_now()

    strategy.setup_module, recorder.on_update = set_up, on_update


def _strategy_arguments(strategy: Any, trial: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for "ddp", or else the script's strategy without the settings that change the result."""
    if size := trial.get("ddp_ranks"):
        return {"strategy": "ddp_find_unused_parameters_true", "accelerator": "cpu", "devices": size, "num_nodes": 1}
    # Equal shares are kept, since they may be there for a step that needs equal batches.
    shares = strategy.settings.shares
    shares = shares if shares and len(set(shares)) == 1 and not trial.get("is_reference") else None
    strategy.settings = replace(strategy.settings, shares=shares, compression=None, local_steps=1, sharding="none")
    return {"strategy": strategy, **({"num_nodes": 1} if trial.get("is_reference") else {})}


def lopsided_shares(slowness: Sequence[float]) -> list[int]:
    """Return a share of 3 for every second rank of the fastest kind of device, and of 1 for the other ranks."""
    larger = [rank for rank, each in enumerate(slowness) if each == 1][::2]
    return [3 if rank in larger else 1 for rank in range(len(slowness))]


def _force_unequal_split(trial: dict[str, Any]) -> None:
    """Make the split lopsided without the `shares` argument, which also changes how some loaders are split."""
    make_balancer = SplitterFactory._balancer

    def lopsided(factory: Any, *args: Any) -> Any:
        settings = factory._settings
        shares = lopsided_shares(factory._ranks.slowness)
        factory._settings = replace(settings, shares=settings.shares or tuple(shares))
        try:
            return make_balancer(factory, *args)
        finally:
            factory._settings = settings

    changes: list[tuple[Any, str, Any]] = [
        (SplitterFactory, "_balancer", lopsided),
        (SubsetSelector, "is_due", lambda *_: False),
    ]
    changes += [(losses, "EQUAL_STEPS", _FABRIC_EQUAL_STEPS)]
    changes += [(Membership, "default_loader_batches", count)] if (count := trial.get("loader_batches")) else []
    for change in changes:
        setattr(*change)


def _describe(
    labels: Sequence[RankLabel], reference: str | None, messages: Sequence[str], splitter: BatchSplitter | None
) -> Result:
    is_equal = splitter is None or splitter.method is SplitMethod.EQUAL
    return {
        "ranks": [each._asdict() for each in labels],
        "reference": reference,
        "messages": list(messages),
        "split": splitter and splitter.plan().batch_sizes,
        "is_equal": is_equal,
        "is_balanced": splitter is not None and not is_equal and splitter.balancer.total > len(labels),
    }


def _strides(optimizer: Optimizer) -> list[tuple[Tensor, int]]:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    count = max(_SAMPLED // max(len(parameters), 1), _LEAST_OF_A_TENSOR)
    # An odd stride does not keep to one column.
    return [(each, math.ceil(each.numel() / count) | 1) for each in parameters]


def _sample(tensor: Tensor, stride: int) -> Tensor:
    values = tensor.detach().to_dense().reshape(-1)[::stride].cpu()
    return (values.real if values.is_complex() else values).to(torch.float64, copy=True)
