"""What a run shows its user, through Lightning's progress bar and loggers."""

import socket
from collections.abc import Sequence

from lightning_hetero import compat
from lightning_hetero.balance.plan import Plan
from lightning_hetero.comm.world import World
from lightning_hetero.loop import Lap
from lightning_hetero.monitor.table import Scoreboard, Seat


class Display:
    """Only rank 0 shows anything."""

    def __init__(self, trainer: compat.Trainer, world: World) -> None:
        self._trainer, self._active = trainer, world.rank == 0
        self._world, self._board = world, Scoreboard([])
        self._connection = f", over {world.backend}" if world.size > 1 else ""
        for team in world.teams:
            self._connection += f"; ranks {', '.join(map(str, team))} sum among themselves first"
        self._said: set[str] = set()
        self._started = False
        self._table_shown = False

    def seat(self, precision: str) -> None:
        """Learn where every rank runs. Called on all ranks together."""
        seat = Seat(socket.gethostname(), str(self._world.device), precision)
        self._board = Scoreboard(self._world.channel.exchange("starting", seat))

    def say(self, message: str) -> None:
        """Show ``message``, unless this run already has."""
        if self._active and message not in self._said:
            self._said.add(message)
            self._print(f"hetero: {message}")

    def record(self, plan: Plan | None, laps: Sequence[Lap]) -> None:
        if self._active and plan is not None:
            table = self._board.record(plan.batch_sizes, [lap.samples for lap in laps], [lap.timing for lap in laps])
            if table:
                self._print(table)
                self._table_shown = True

    def start(self, plan: Plan | None) -> None:
        if plan is None:
            self.say(f"starting{self._connection}")
        elif self._active and not self._started:
            self._started = True
            self._print(self._board.start(plan.batch_sizes, self._connection))

    def end_step(self) -> None:
        shown, self._table_shown = self._table_shown, False
        if self._started and (shown or compat.writes_logs_now(self._trainer)):
            for logger in self._trainer.loggers:
                logger.log_metrics(self._board.metrics(), step=compat.logging_step(self._trainer))

    def _print(self, text: str) -> None:
        bar = self._trainer.progress_bar_callback
        # A bar prints above itself, but only while it is drawn.
        (bar.print if self._started and bar is not None and bar.is_enabled else print)(text)
