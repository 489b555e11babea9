"""Saves a checkpoint when a fit has to stop, and tells the user how to resume from it."""

import os
import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.log import logger
from lightning_hetero.lightning.patches import Trainer

_NAME = "interrupted.ckpt"


class TooFewRanks(RankFailure):
    """Raised when the ranks that are left cannot go on, after they have saved a checkpoint."""


def save(trainer: Trainer) -> str:
    """Save the checkpoint and return a message for the user. A driver calls this, or all ranks, which blocks."""
    trainer.save_checkpoint(path := _path(trainer))
    return f"A checkpoint is saved. To resume: {resume_command(path)}"


def save_alone(trainer: Trainer, since: float, is_applying: bool) -> None:
    """Save without the other ranks, after a failure that ends the job. One survivor saves on each shared disk.

    Args:
        since: When the run began. A later file is another survivor's.
        is_applying: Whether an optimizer may have moved the weights in the step that failed.
    """
    path, who = _path(trainer), f"rank {trainer.global_rank}, on {socket.gethostname()},"
    try:
        with _locked(os.path.dirname(path)), trainer.strategy.alone():
            if os.path.exists(path) and os.path.getmtime(path) > since:
                return
            trainer.save_checkpoint(path)
    except Exception as error:
        message = f"{who} could not save a checkpoint: {error!r}"
    else:
        doubt = " The step that failed runs again, though a part of it may have been applied." * is_applying
        message = f"{who} has saved a checkpoint.{doubt} To resume: {resume_command(path)}"
    logger.warning(message)


def _path(trainer: Trainer) -> str:
    return os.path.join(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir, _NAME)


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    """Lock ``folder``, since the ranks' store may have gone with rank 0. If it cannot be locked, each rank saves."""
    import fcntl  # Windows has none, and must get as far as the strategy's refusal.

    with ExitStack() as stack:
        if "://" not in folder:
            os.makedirs(folder, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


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
