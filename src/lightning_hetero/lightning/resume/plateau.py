"""Makes the end-of-epoch step of ``ReduceLROnPlateau`` schedulers, which Lightning loses across a resume.

Lightning saves an epoch's checkpoint before that step, and skips the step in an epoch that was resumed half-way.
"""

from typing import Any

from typing_extensions import override

from lightning_hetero.base.state import Stateful
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer


class PlateauStep(Stateful):
    def __init__(self, trainer: Trainer) -> None:
        self.due = False
        """Whether an epoch has ended, and the schedulers have not stepped since."""
        self._trainer = trainer
        self._saved: dict[str, float] = {}

    @override
    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        return {"plateau": self.transfer_state()}

    @override
    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self.finish_transfer(state["plateau"])

    @override
    def transfer_state(self) -> dict[str, float] | None:
        """Return the monitored values if the step is due, and otherwise ``None``."""
        if not self.due:
            return None
        known = self._saved | patches.known_metrics(self._trainer)
        return {name: float(known[name]) for name in self._monitors() if name in known}

    @override
    def finish_transfer(self, state: dict[str, float] | None) -> None:
        self.due, self._saved = state is not None, state or {}

    def step_if_due(self) -> None:
        """Step the schedulers, if Lightning has skipped their step."""
        values, monitors = self.transfer_state(), self._monitors()
        if values and len(values) == len(monitors):
            patches.step_plateau_schedulers(self._trainer, values)
        self.done()

    def done(self) -> None:
        self.due, self._saved = False, {}

    def _monitors(self) -> set[str]:
        configs = self._trainer.lr_scheduler_configs
        return {
            each.monitor for each in configs if each.reduce_on_plateau and each.interval == "epoch" and each.monitor
        }
