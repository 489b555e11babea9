"""The plateau schedulers' step at the end of an epoch, which Lightning loses across a resume.

It saves an epoch's checkpoint before that step, and skips the step in an epoch that was resumed half-way.
"""

from lightning_hetero import compat


class Plateau:
    def __init__(self, trainer: compat.Trainer) -> None:
        self.due = False
        """Whether an epoch has ended, and the schedulers have not stepped since."""
        self._trainer = trainer
        self._saved: dict[str, float] = {}

    def state_dict(self) -> dict[str, float] | None:
        """The monitored values, if the step is due."""
        if not self.due:
            return None
        known = self._saved | compat.known_metrics(self._trainer)
        return {name: float(known[name]) for name in self._monitors() if name in known}

    def load_state_dict(self, state: dict[str, float] | None) -> None:
        self.due, self._saved = state is not None, state or {}

    def catch_up(self) -> None:
        """Make the step, if Lightning has passed it by."""
        values, monitors = self.state_dict(), self._monitors()
        if values and len(values) == len(monitors):
            compat.step_plateau_schedulers(self._trainer, values)
        self.done()

    def done(self) -> None:
        self.due, self._saved = False, {}

    def _monitors(self) -> set[str]:
        configs = self._trainer.lr_scheduler_configs
        return {
            each.monitor for each in configs if each.reduce_on_plateau and each.interval == "epoch" and each.monitor
        }
