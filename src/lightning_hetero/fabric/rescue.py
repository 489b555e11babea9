"""Saves the modules and optimizers of a hand-written loop that has to stop."""

import os
import socket
from collections.abc import Sequence
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from lightning_hetero.base.log import logger
from lightning_hetero.elastic import checkpoints, shard_files
from lightning_hetero.parallel.sharding.state import is_sharded

_NAME = "interrupted.ckpt"


class CannotContinue(RuntimeError):
    """All ranks raise this error in place of an update that would match neither one process nor "ddp"."""


class TrainingState(Protocol):
    modules: nn.ModuleList
    updates: int

    def optimizers(self) -> Sequence[Optimizer]: ...


def save(trained: TrainingState, rank: int, world_size: int, since: float) -> None:
    """Save in the working folder without the other ranks. Every live rank calls this, and one writes on each disk.

    Args:
        since: A time shortly before the failure. A later file is another rank's, and an earlier one is stale.
    """
    path, who = os.path.abspath(_NAME), f"rank {rank}, on {socket.gethostname()},"
    try:
        shard_files.collect(trained.optimizers(), os.path.dirname(path), world_size)
        whole = [] if any(map(is_sharded, trained.optimizers())) else trained.optimizers()
        state = _numbered("model", list(trained.modules)) | _numbered("optimizer", whole)
        with checkpoints.locked(os.path.dirname(path)):
            if os.path.exists(path) and os.path.getmtime(path) > since:
                return
            with checkpoints.atomic_write(path) as unfinished:
                checkpoints.save(state | {"updates": trained.updates}, unfinished)
    except Exception as error:
        logger.warning(f"{who} could not save a checkpoint: {error!r}")
        return
    lost = " A part of the optimizer's state is lost." * (len(whole) < len(trained.optimizers()))
    names = ", ".join(f"{name!r}: {name}" for name in state)
    logger.warning(
        f"{who} has saved a checkpoint after {trained.updates} updates.{lost} To go on, call "
        f"fabric.load({path!r}, {{{names}}}), and restore your loop's own counters and schedulers."
    )


def _numbered(name: str, objects: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}_{number + 1}" if number else name: each.state_dict() for number, each in enumerate(objects)}
