"""What a run shows its user, through Lightning's progress bar and loggers."""

import socket
from collections.abc import Callable, Mapping, Sequence

from lightning_hetero import compat
from lightning_hetero.balance.plan import Plan
from lightning_hetero.comm.world import World
from lightning_hetero.data.dealer import Dealer, Method
from lightning_hetero.engine.attributes import Path
from lightning_hetero.monitor.table import Scoreboard, Seat
from lightning_hetero.run.loop import Lap

_REFERENCES = {
    "global batch": "the loss is that of one process on each global batch",
    "loader batch": 'the loss is averaged over the loader\'s batches, as under "ddp"',
    "window": "the loss is weighted by loss_weight over all samples of an update",
}


class Display:
    """Only rank 0 shows anything, whichever process that is.

    Args:
        on_message: Given each message that is said.
    """

    def __init__(self, trainer: compat.Trainer, world: World, on_message: Callable[[str], None]) -> None:
        self._on_message = on_message
        self._trainer, self._world, self._board = trainer, world, Scoreboard([])
        self.seats: list[Seat] = []
        self._said: set[str] = set()
        self._started: tuple[Method, int, bool] | None = None
        self._has_trained = False
        self._table_shown = False
        bar = trainer.progress_bar_callback
        # Lightning turns it off on the other ranks.
        self._bar_is_hidden = bar is not None and getattr(bar, "is_enabled", False) and not self._active

    @property
    def _active(self) -> bool:
        return bool(self._trainer.is_global_zero)

    @property
    def _connection(self) -> str:
        teams = (f"; ranks {', '.join(map(str, team))} sum among themselves first" for team in self._world.teams)
        return f", over {self._world.backend}{''.join(teams)}" if self._world.size > 1 else ""

    def seat(self, precision: str) -> None:
        """Learn where every rank runs. Called on all ranks together."""
        seat = Seat(socket.gethostname(), str(self._world.device), precision)
        self.seats = self._world.channel.exchange("starting", seat)
        self._board, self._started = Scoreboard(self.seats), None

    def take_over(self) -> None:
        """Show the progress bar, if this process has become rank 0."""
        if self._active and self._bar_is_hidden:
            self._bar_is_hidden = False
            compat.show_progress(self._trainer)

    def end_training(self) -> None:
        self._has_trained = False

    def partial(self, name: str) -> None:
        self.say(f"{name} is partial in epoch {self._trainer.current_epoch}: it lacks a lost rank's samples.")
        for logger in self._trainer.loggers:
            logger.log_metrics({f"hetero/partial/{name}": 1.0}, step=compat.logging_step(self._trainer))

    def tallies(self, values: Mapping[Path, object]) -> None:
        """Given the attributes that have changed in this epoch, when a rank has gone."""
        if names := sorted({str(path[-1]) for path in values}):
            self.say(
                f"epoch {self._trainer.current_epoch} has changed {', '.join(names)}. Any of these that each rank "
                "collects from its own samples is now partial."
            )

    def say(self, message: str) -> None:
        """Show ``message``, unless this run already has."""
        if message not in self._said:
            self._said.add(message)
            self._on_message(message)
            if self._active:
                self._print(f"hetero: {message}")

    def record(self, plan: Plan | None, laps: Sequence[Lap]) -> None:
        if self._started and plan is not None:
            table = self._board.record(plan.batch_sizes, [lap.samples for lap in laps], [lap.timing for lap in laps])
            if table:
                self._print(table)
                self._table_shown = True

    def start(self, dealer: Dealer | None, has_loss_weight: bool) -> None:
        """Show how training is divided, unless that has been shown."""
        if dealer is None:
            self.say(f"starting{self._connection}")
        elif self._active and self._started != (shown := (dealer.method, dealer.window, has_loss_weight)):
            self._started, self._board = shown, Scoreboard(self.seats)
            reference = (
                "window" if has_loss_weight else "global batch" if dealer.method is Method.SLICED else "loader batch"
            )
            note = f"reference: {reference} ({_REFERENCES[reference]})" if self._world.size > 1 else ""
            sizes = dealer.plan().batch_sizes
            self._print(self._board.start(sizes, self._connection, self._has_trained, dealer.window, note))
        self._has_trained = True

    def end_step(self) -> None:
        shown, self._table_shown = self._table_shown, False
        if self._started and self._board.has_timings and (shown or compat.writes_logs_now(self._trainer)):
            for logger in self._trainer.loggers:
                logger.log_metrics(self._board.metrics(), step=compat.logging_step(self._trainer))

    def _print(self, text: str) -> None:
        bar = self._trainer.progress_bar_callback
        # A bar prints above itself, but only while it is drawn.
        (bar.print if self._has_trained and bar is not None and bar.is_enabled else print)(text)
