"""Decides when to compare the replicas: on a schedule, and whenever random draws may have made them diverge."""

from collections.abc import Callable

from lightning_hetero.comm.world import World
from lightning_hetero.engine.randomness import RngManager
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.loop import Loop
from lightning_hetero.lightning.run.reports import StepExchange
from lightning_hetero.parallel import replicas
from lightning_hetero.parallel.drift import DriftRepair, RandomDraws, may_have_diverged


class ReplicaCheck:
    """Runs `DriftRepair` when it is due. All ranks call each method together, and it may block for the others.

    Args:
        say: Shows a message to the user, once.
    """

    def __init__(
        self,
        trainer: Trainer,
        world: World,
        randomness: RngManager,
        reports: StepExchange,
        say: Callable[[str], None],
    ) -> None:
        self.drift = DriftRepair(world, trainer.lightning_module, say)
        self.align_buffers: Callable[[], None] = lambda: None
        """Called when buffers may hold random numbers that differ between ranks."""
        self.shares_optimizer_state: Callable[[], bool] = lambda: True
        self._trainer, self._world, self._randomness, self._reports = trainer, world, randomness, reports
        self._draws = RandomDraws.NONE

    def compare(self) -> None:
        trainer = self._trainer
        draws, self._draws = max(self._draws, self._randomness.take_draws()), RandomDraws.NONE
        optimizers = trainer.optimizers if self.shares_optimizer_state() else []

        def compare() -> None:
            if self._world.size > 1 and self.drift.compare(optimizers, trainer.global_step, draws):
                replicas.copy_non_persistent_buffers(self._world, trainer.lightning_module)
                self.align_buffers()

        trainer.strategy.atomically(compare)

    def close_step(self) -> None:
        """Exchange what the hooks after a window's exchange have logged, asked for or drawn at random."""
        draws = self._randomness.take_draws()
        if may_have_diverged(self._reports.close_step(draws)):
            self._draws, self.drift.must_resync = draws, True

    def before_forward(self, loop: Loop) -> None:
        """Compare the replicas before a window's first step, if due. Checking start hooks' draws costs an exchange."""
        is_due = self.drift.is_due(self._trainer.global_step)
        if not is_due and loop.framework.has_start_hooks and self._randomness.may_disagree:
            draws = self._randomness.take_draws()
            is_due = may_have_diverged(self._world.channel.exchange("starting a training step", draws))
            self._draws = draws if is_due else RandomDraws.NONE
        if is_due:
            loop.timer.stop()
            self.compare()
            loop.timer.start()
