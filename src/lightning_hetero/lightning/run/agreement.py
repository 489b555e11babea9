"""Checks that all ranks have the same settings, since each node may run its own copy of the script.

All ranks call each ``check_`` function together. It blocks for one exchange, and raises `ValueError` on a mismatch.
"""

import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from numbers import Real
from typing import Any

from torch import Tensor

from lightning_hetero.comm.channel import Channel
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer

_TRAINER_SETTINGS = (
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "overfit_batches"),
    *(f"limit_{stage}_batches" for stage in ("train", "val", "test", "predict")),
    *("val_check_interval", "check_val_every_n_epoch", "num_sanity_val_steps", "reload_dataloaders_every_n_epochs"),
)
# A setting with one of these words in its name says where or how fast a node computes, so it may differ.
_NODE_SPECIFIC = re.compile(
    r"\b(paths?|dirs?|directory|folder|files?|filename|root|ur[il]|cache|ckpt|checkpoint|resume|workers?|prefetch|pin"
    r"|threads|procs?|jobs|[cg]pus?|cuda|devices?|accelerator|compile|(local|global|node) rank|host|hostname|port|addr"
    r"|address|shard|seed|(run|job|experiment|exp) (id|name)|uuid|timestamp|verbose|instantiator|foreach|fused"
    r"|capturable)\b"
)
_DEVICE = re.compile(r"(cuda|cpu|mps|xpu|gpu)(:\d+)?")
_MAX_DEPTH, _MAX_ITEMS = 6, 2000
_TIMESTAMP_DIGITS = 6  # A string with this many digits is taken for a timestamp or the like, and may differ.
_REMEDY = "Give every machine the same script, config and arguments."


def check_trainer(trainer: Trainer, channel: Channel) -> None:
    own = {f"Trainer({name}=...)": getattr(trainer, name, None) for name in _TRAINER_SETTINGS}
    own["Trainer(use_distributed_sampler=...)"] = patches.uses_distributed_sampler(trainer)
    own["Trainer(sync_batchnorm=...)"] = trainer.strategy.sync_batchnorm
    own["automatic_optimization"] = trainer.lightning_module.automatic_optimization
    _check(channel, {name: each.value if isinstance(each, Enum) else each for name, each in own.items()}, _REMEDY)


def check_hyperparameters(trainer: Trainer, channel: Channel, is_resuming: bool) -> None:
    own = dict(_flatten(trainer.lightning_module.hparams, "", _MAX_DEPTH))
    if not patches.uses_distributed_sampler(trainer):
        own = {name: each for name, each in own.items() if "batch_size" not in name}
    remedy = f"{_REMEDY} If it may differ, leave it out with save_hyperparameters(ignore=...)."
    if is_resuming:
        # LightningCLI builds the model from a checkpoint's hyperparameters, but only where it finds the file.
        remedy = f"Rank 0 has the checkpoint: pass its run's config on every machine, or copy it to each. {remedy}"
    _check(channel, {f"The model's hyperparameter {name[1:]}": each for name, each in own.items()}, remedy)


def check_accumulation(trainer: Trainer, channel: Channel) -> None:
    """Compare ``accumulate_grad_batches``, which a callback may change for each epoch."""
    _check(channel, {"accumulate_grad_batches": trainer.accumulate_grad_batches}, _REMEDY)


def check_optimizers(trainer: Trainer, channel: Channel) -> None:
    """Compare optimizers and schedulers before the first step, once checkpoints and hooks have changed them."""
    own: dict[str, Any] = {}
    schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
    own["The list of optimizers and schedulers"] = str(
        [type(each).__name__ for each in (*trainer.optimizers, *schedulers)]
    )
    for number, optimizer in enumerate(trainer.optimizers):
        for index, group in enumerate(optimizer.param_groups):
            where = f" in group {index}" * (len(optimizer.param_groups) > 1) + f" of optimizer {number}" * (number > 0)
            settings = {name: each for name, each in group.items() if name not in ("params", "param_names")}
            own |= {f"The optimizer's {name[1:]}{where}": each for name, each in _flatten(settings, "", 2)}
    for number, scheduler in enumerate(schedulers):
        public = {name: each for name, each in vars(scheduler).items() if not name.startswith("_")}
        own |= {f"Scheduler {number}'s {name[1:]}": each for name, each in _flatten(public, "", 2)}
    _check(channel, own, _REMEDY)


def _flatten(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each number and string in a setting, except those that may differ between nodes."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    elif is_dataclass(value):
        value = {each.name: getattr(value, each.name, None) for each in fields(value)}
    value = vars(value) if isinstance(value, Namespace) else value.name if isinstance(value, Enum) else value
    if value is None or isinstance(value, Real):
        yield name, value
    elif isinstance(value, str):
        is_path_or_device = os.sep in value or _DEVICE.fullmatch(value) or os.path.exists(value)
        yield from [] if is_path_or_device or len(re.findall(r"\d", value)) >= _TIMESTAMP_DIGITS else [(name, value)]
    elif depth and isinstance(value, Mapping) and len(value) <= _MAX_ITEMS:
        for key in value:
            if not _NODE_SPECIFIC.search(re.sub(r"[_\W]|(?<=[a-z])(?=[A-Z])", " ", str(key)).lower()):
                yield from _flatten(_item(value, key), f"{name}.{key}", depth - 1)
    elif depth and isinstance(value, Sequence) and len(value) <= _MAX_ITEMS:
        yield f"{name}'s length", len(value)
        items = [_item(value, index) for index in range(len(value))]
        # Each process has its own order for a list that was made from a set of names.
        for index, item in enumerate(sorted(items) if all(isinstance(each, str) for each in items) else items):
            yield from _flatten(item, f"{name}[{index}]", depth - 1)


def _item(holder: Any, key: Any) -> Any:
    """Return ``holder[key]``, or ``...`` on an error. OmegaConf raises if a value or a variable in it is missing."""
    try:
        return holder[key]
    except Exception:
        return ...


def _check(channel: Channel, own: dict[str, Any], remedy: str) -> None:
    first, *others = channel.exchange("comparing settings", own)
    for rank, theirs in enumerate(others, 1):
        for name in (name for name in first if name in theirs):
            if not _is_same(first[name], theirs[name]):
                raise ValueError(f"{name} is {first[name]!r} on rank 0 but {theirs[name]!r} on rank {rank}. {remedy}")


def _is_same(first: Any, other: Any) -> bool:
    if isinstance(first, Real) and isinstance(other, Real):
        # Machines round a schedule differently.
        return math.isclose(first, other, rel_tol=1e-6) or (math.isnan(first) and math.isnan(other))
    return bool(first == other)
