"""The services that a driver gives its workers for a Trainer's checkpoints."""

import io
import weakref
from functools import partial
from typing import IO, Any

import fsspec
import torch
from typing_extensions import override

from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.recording import record_folder
from lightning_hetero.remote.driver.services import DriverServices
from lightning_hetero.remote.messages import ObjectHandle


class TrainerServices(DriverServices):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(partial(record_folder, trainer), trainer.state.fn == "fit")
        self._trainer = trainer
        self._may_restart = True
        self.first_checkpoint: str | None = None
        """The checkpoint that the call has resumed from."""

    def after_save_checkpoint(self, logger: Any, callback: Any, state: dict[str, Any]) -> None:
        vars(callback).update(state)
        logger.after_save_checkpoint(weakref.proxy(callback))

    def find_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        path = patches.find_checkpoint(self._trainer, *args, **kwargs)
        self.first_checkpoint = self.first_checkpoint or (path and str(path))
        return path

    @override
    def note_checkpoint(self, path: str, is_whole: bool) -> None:
        super().note_checkpoint(path, is_whole)
        self._may_restart |= is_whole

    def take_restart_checkpoint(self) -> str | None:
        """Return `last_checkpoint`, or ``None`` if none was saved since the last restart, to avoid an endless loop."""
        may_restart, self._may_restart = self._may_restart, False
        return self.last_checkpoint() if may_restart else None

    def last_checkpoint(self) -> str | None:
        """Return the latest checkpoint that the fit can resume from, if one still exists."""
        paths = filter(None, [*reversed(self.checkpoints), self.first_checkpoint])
        return next((each for each in paths if fsspec.core.url_to_fs(each)[0].exists(each)), None)

    def file_system(self, path: str) -> ObjectHandle:
        return self.lend(fsspec.core.url_to_fs(path)[0])

    def link_checkpoint(self, target: str, link: str) -> None:
        patches.link_checkpoint(self._trainer, target, link)


class SavedOptimizerState:
    """Reads the optimizers' and schedulers' part of a checkpoint, as the last fit left it."""

    def __init__(self, file: IO[bytes] | None) -> None:
        self._file = file
        if file is not None:
            weakref.finalize(self, file.close)

    def __call__(self) -> dict[str, Any]:
        if self._file is None:
            raise RuntimeError("The optimizers' state did not come back from the workers. Pass weights_only=True.")
        self._file.seek(0, io.SEEK_SET)
        state: dict[str, Any] = torch.load(self._file, weights_only=False)
        return state
