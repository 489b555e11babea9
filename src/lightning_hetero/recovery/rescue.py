"""The checkpoint of a fit that has to stop, and how to resume from it."""

import os
import shlex
import sys

from lightning_hetero import compat
from lightning_hetero.launch.watch import RankFailure

_NAME = "interrupted.ckpt"


class Stopped(RankFailure):
    """Too few ranks are left, and they have saved a checkpoint."""


def save(trainer: compat.Trainer) -> str:
    """Called on all ranks together, or on a driver. Returns what to tell the user."""
    folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
    path = os.path.join(folder, _NAME)
    with compat.validation_still_due(trainer):
        trainer.save_checkpoint(path)
    return f"A checkpoint is saved. To resume: {command(path)}"


def command(path: str) -> str:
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
