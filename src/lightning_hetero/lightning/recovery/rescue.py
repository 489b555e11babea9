"""Saves a checkpoint when a fit has to stop, and tells the user how to resume from it."""

import os
import shlex
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.elastic import checkpoints, shard_files
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.sharding_inputs import TrainerShardingInputs, checkpoint_folder
from lightning_hetero.parallel.sharding.state import is_sharded

_NAME = "interrupted.ckpt"


class TooFewRanks(RankFailure):
    """Raised when the ranks that are left cannot go on, after they have saved a checkpoint."""


def save(trainer: Trainer) -> str:
    """Save the checkpoint and return a message for the user. Call this on a driver, or on all ranks together."""
    trainer.save_checkpoint(path := _path(trainer))
    return f"A checkpoint is saved. To resume: {resume_command(path)}"


def save_weights(trainer: Trainer, beside: str | None = None) -> str:
    """Save the weights of a fit whose optimizer state is lost, and return a message for the user."""
    trainer.save_checkpoint(path := _weights_path(beside or _path(trainer)), weights_only=True)
    return _weights_message(path)


def collect_shards(trainer: Trainer) -> bool:
    """After a failure, make a sharded optimizer state whole if that is possible, and return whether it is whole.

    Every live rank calls this, and waits some seconds for the others.
    """
    if any(map(is_sharded, trainer.optimizers)):
        inputs = TrainerShardingInputs(trainer)
        shard_files.collect(inputs.optimizers(), inputs.scratch_folder(), trainer.world_size)
    return not any(map(is_sharded, trainer.optimizers))


def complete_checkpoint(trainer: Trainer, checkpoint: dict[str, Any], path: str | Path) -> str | Path:
    """Put a failed fit's sharded state in ``checkpoint``, and return where to save it. Every live rank calls this.

    If that state is lost, the weights go to another file, so that they do not replace an earlier, whole checkpoint.
    """
    if collect_shards(trainer):
        checkpoint["optimizer_states"] = [each.state_dict() for each in trainer.optimizers]
        return path
    if trainer.is_global_zero:
        for key in ("optimizer_states", "lr_schedulers", checkpoints.KEY):
            checkpoint.pop(key, None)
        logger.warning(_weights_message(path := _weights_path(str(path))))
    return path


def save_alone(trainer: Trainer, rank: int, since: float, is_applying: bool, path: str | None = None) -> None:
    """Save without the other ranks, after a failure that ends the job. One survivor saves on each shared disk.

    Args:
        rank: This process's rank in the job.
        since: A time shortly before the failure. A later file is another survivor's, and an earlier one is stale.
        is_applying: Whether an optimizer may have moved the weights in the step that failed.
        path: The file to write, by default beside the other checkpoints.
    """
    path, who = path or _path(trainer), f"rank {rank}, on {socket.gethostname()},"
    try:
        is_whole = collect_shards(trainer)
        with checkpoints.locked(os.path.dirname(path)), trainer.strategy.alone():
            earlier = [path] if is_whole else [path, _weights_path(path)]
            if any(os.path.exists(each) and os.path.getmtime(each) > since for each in earlier):
                return
            if not is_whole:
                logger.warning(f"{who} could not save a whole checkpoint. {save_weights(trainer, path)}")
                return
            trainer.save_checkpoint(path)
    except Exception as error:
        message = f"{who} could not save a checkpoint: {error!r}"
    else:
        doubt = " The step that failed runs again, though a part of it may have been applied." * is_applying
        message = f"{who} has saved a checkpoint.{doubt} To resume: {resume_command(path)}"
    logger.warning(message)


def save_after_sitting_out(trainer: Trainer, since: float, step: int) -> None:
    """After a failure, wait while the ranks that trained save. If none has, rank 0 saves its state of ``step``.

    A rank ends the ranks that it has started when it exits, so every rank that sat out waits.
    """
    path = _path(trainer)
    time.sleep(timeouts().grace)
    with checkpoints.locked(os.path.dirname(path)), suppress(OSError):
        is_saved = os.path.exists(path) and os.path.getmtime(path) > since
        if trainer.is_global_zero and step and not (is_saved or any(map(is_sharded, trainer.optimizers))):
            # It has a name of its own, since a slow rank may yet save a later one.
            older = "{}-step={step}{}".format(*os.path.splitext(path), step=step)
            with trainer.strategy.alone():
                trainer.save_checkpoint(older)
            logger.warning(
                f"rank 0 has sat out since step {step}, and has saved that step's checkpoint. If another machine has a "
                f"newer {os.path.basename(path)}, use that. Otherwise resume with: {resume_command(older)}"
            )


def _path(trainer: Trainer) -> str:
    return os.path.join(checkpoint_folder(trainer), _NAME)


def _weights_path(path: str) -> str:
    return "{}-weights{}".format(*os.path.splitext(path))


def _weights_message(path: str) -> str:
    return (
        f"A part of the optimizer's state is lost, so {path} has only the weights. To go on with the same "
        "training, resume from the last whole checkpoint."
    )


def resume_command(path: str) -> str:
    """Return the LightningCLI command line, or else the Python call, that resumes from ``path``."""
    if "fit" not in sys.argv or not any(
        name.endswith("lightning.cli") or "pytorch.cli" in name for name in sys.modules
    ):
        return f"trainer.fit(..., ckpt_path={path!r})"
    kept: list[str] = []
    for argument in sys.argv:
        if kept[-1:] == ["--ckpt_path"]:
            kept.pop()
        elif not argument.startswith("--ckpt_path="):
            kept.append(argument)
    return shlex.join(["python", *kept, "--ckpt_path", path])
