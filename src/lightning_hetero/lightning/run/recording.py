"""Tells a fit's record what it needs to know of the Trainer."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lightning_hetero.base.log import logger
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.parallel.methods import SYNC_METHODS


class TrainerRecordSource:
    """Implements `RecordSource` for a Trainer."""

    def __init__(self, trainer: Trainer, compression: str | None) -> None:
        self._trainer, self._method = trainer, SYNC_METHODS[compression]

    @property
    def step(self) -> int:
        return int(self._trainer.global_step)

    @property
    def writes(self) -> bool:
        return self._trainer.global_rank == 0 and not self._trainer.strategy.is_joining

    @property
    def is_trial(self) -> bool:
        """Whether the tuner or ``fast_dev_run`` is running. Both replace the loggers with a ``DummyLogger``."""
        return bool(self._trainer.logger.__class__.__name__ == "DummyLogger")

    def metrics(self) -> dict[str, Any]:
        return patches.known_metrics(self._trainer)

    def bytes_per_batch(self) -> float:
        return self._method.bytes_per_step(self._trainer.lightning_module) / int(self._trainer.accumulate_grad_batches)


def record_folder(trainer: Trainer) -> Path | None:
    """Return the folder for the record, without ``trainer.log_dir``, which would wait for the other ranks."""
    if not trainer.loggers and not trainer.checkpoint_callbacks:
        return None
    return local_log_folder(trainer.loggers, trainer.default_root_dir)


def local_log_folder(loggers: Iterable[Any], default: str) -> Path | None:
    """Return the first of the loggers' folders that is on a local disk, or else ``default`` if that is."""
    for folder in [*(getattr(each, name, None) for each in loggers for name in ("log_dir", "save_dir")), default]:
        if isinstance(folder, str | Path) and "://" not in str(folder):
            return Path(folder).absolute()
    logger.warning("this run keeps no record, since none of its log folders is on a local disk.")
    return None
