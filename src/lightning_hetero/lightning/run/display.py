"""Shows a run's messages and its table of ranks, through Lightning's progress bar and loggers."""

import socket
from collections.abc import Callable, Iterable, Sequence

from lightning_hetero.balance.plan import Plan
from lightning_hetero.base.attributes import Path
from lightning_hetero.comm.world import World
from lightning_hetero.data.splitter import BatchSplitter, SplitMethod
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.monitor.step_timing import StepTiming
from lightning_hetero.monitor.table import RankLabel, RankTable, reference_note


class Display:
    """Prints on whichever process is rank 0. Only `label_ranks` involves the other ranks.

    Args:
        on_message: Called on every rank with each new message.
    """

    def __init__(self, trainer: Trainer, world: World, on_message: Callable[[str], None]) -> None:
        self._on_message = on_message
        self._trainer, self._world, self._table = trainer, world, RankTable([])
        self.labels: list[RankLabel] = []
        self._absent: Sequence[RankLabel] = ()
        self._columns: dict[str, list[str]] = {}
        self.said: list[str] = []
        self.reference: str | None = None
        self._started: tuple[object, ...] | None = None
        self._has_trained = False
        self._table_shown = False
        self._earlier: dict[object, tuple[RankTable, tuple[object, ...] | None]] = {}
        """The table of each earlier set of ranks, which is not printed again when those ranks come together again."""
        self.takes_local_steps: Callable[[], bool] = lambda: False
        """Returns whether the ranks take local steps."""
        self.show: Callable[[str], None] = self.print
        """Prints a text where the user sees it."""
        bar = trainer.progress_bar_callback
        # Lightning turns it off on the other ranks.
        self._bar_is_hidden = bar is not None and getattr(bar, "is_enabled", False) and not self._is_rank_zero

    @property
    def _is_rank_zero(self) -> bool:
        return bool(self._trainer.is_global_zero)

    @property
    def _leads(self) -> bool:
        return self._trainer.global_rank == 0 and not self._trainer.strategy.is_joining

    @property
    def _connection(self) -> str:
        teams = (f"; ranks {', '.join(map(str, team))} sum among themselves first" for team in self._world.teams)
        return f", over {self._world.backend}{''.join(teams)}" if self._world.size > 1 else ""

    def label_ranks(self, number: int, precision: str, absent: Sequence[RankLabel], may_repeat: bool) -> None:
        """Gather each rank's ``number``, host name, device and precision. Blocks until all ranks call it.

        Args:
            absent: The ranks that sit out.
            may_repeat: Whether these ranks may come together often, and so get their table only the first time.
        """
        if may_repeat:
            self._earlier[tuple(self.labels)] = (self._table, self._started)
        label = RankLabel(number, socket.gethostname(), str(self._world.device), precision)
        self.labels, self._absent, self._columns = self._world.channel.exchange("starting", label), absent, {}
        self._table, self._started = self._earlier.get(tuple(self.labels), (RankTable(self.labels), None))

    def add_columns(self, columns: dict[str, list[str]]) -> None:
        """Add ``columns`` to the tables of the present ranks."""
        self._columns = columns

    def update_progress_bar(self) -> None:
        """Show the progress bar if this process has become rank 0, or hide it if a driver's worker no longer is."""
        is_drawn = getattr(self._trainer.progress_bar_callback, "is_enabled", False)
        if self._is_rank_zero and self._bar_is_hidden:
            self._bar_is_hidden = False
            patches.show_progress(self._trainer)
        elif is_drawn and self._trainer.strategy.has_driver and not (self._is_rank_zero or self._bar_is_hidden):
            self._bar_is_hidden = True
            patches.hide_progress(self._trainer)

    def end_training(self) -> None:
        self._has_trained = False

    def warn_partial_metric(self, name: str) -> None:
        self.say(f"{name} is partial in epoch {self._trainer.current_epoch}: it lacks a lost rank's samples.")
        for logger in self._trainer.loggers:
            logger.log_metrics({f"hetero/partial/{name}": 1.0}, step=patches.logging_step(self._trainer))

    def warn_partial_attributes(self, paths: Iterable[Path]) -> None:
        """Warn that the attributes which have changed in this epoch may lack the samples of a rank that has gone."""
        if names := sorted({str(path[-1]) for path in paths}):
            self.say(
                f"epoch {self._trainer.current_epoch} has changed {', '.join(names)}. Any of these that each rank "
                "collects from its own samples is now partial."
            )

    def say(self, message: str) -> None:
        """Show ``message``, unless this run already has."""
        if message not in self.said:
            self.said.append(message)
            self._on_message(message)
            if self._leads:
                self.show(f"hetero: {message}")

    def say_local_steps(self, steps: int, is_fixed: bool) -> None:
        if steps == 1:
            self.say("the link is fast enough now, so the ranks sum their gradients at every step again.")
        elif is_fixed:
            self.say(f"the ranks take local steps, and exchange their weights once in {steps} steps.")
        else:
            self.say(
                f"the link holds training back, so from step {self._trainer.global_step} the ranks take local steps. "
                f"They exchange their weights once in {steps} steps at first, and adjust that to the link's speed."
            )

    def record(self, plan: Plan | None, step_timings: Sequence[StepTiming]) -> None:
        if self._started and plan is not None:
            table = self._table.record(
                plan.batch_sizes, [each.samples for each in step_timings], [each.timing for each in step_timings]
            )
            if table:
                self.show(table)
                self._table_shown = True

    def start(self, splitter: BatchSplitter | None, has_loss_weight: bool) -> None:
        """Print how training is split between the ranks, unless that has been printed already."""
        if splitter is None:
            self.say(f"starting{self._connection}")
            self._has_trained = True
            return
        by_method = "global batch" if splitter.method is SplitMethod.SLICED else "loader batch"
        self.reference = "none" if self.takes_local_steps() else "window" if has_loss_weight else by_method
        if self._leads and self._started != (
            shown := (splitter.method, splitter.window, has_loss_weight, self.takes_local_steps())
        ):
            self._started, self._table = shown, RankTable(self.labels, lambda: self._columns)
            self._table.absent = self._absent
            note = reference_note(self.reference) if self._world.size > 1 else ""
            sizes = splitter.plan().batch_sizes
            self.show(self._table.start(sizes, self._connection, self._has_trained, splitter.window, note))
        self._has_trained = True

    def end_step(self) -> None:
        shown, self._table_shown = self._table_shown, False
        if self._started and self._table.has_timings and (shown or patches.writes_logs_now(self._trainer)):
            for logger in self._trainer.loggers:
                logger.log_metrics(self._table.metrics(), step=patches.logging_step(self._trainer))

    def print(self, text: str) -> None:
        """Print ``text`` in this process."""
        bar = self._trainer.progress_bar_callback
        # A bar prints above itself, but only while it is drawn.
        (bar.print if self._has_trained and bar is not None and bar.is_enabled else print)(text)
