"""Shows the messages and the table of ranks of a hand-written loop, and keeps its record."""

import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_hetero.comm.world import World
from lightning_hetero.data.step import Step
from lightning_hetero.lightning.run.recording import local_log_folder
from lightning_hetero.monitor.record import Line, RecordWriter
from lightning_hetero.monitor.recorder import RunRecorder
from lightning_hetero.monitor.step_timing import StepTiming
from lightning_hetero.monitor.table import RankLabel, RankTable, reference_note, sharding_columns
from lightning_hetero.parallel.methods import SYNC_METHODS


class Reporter:
    """Prints and writes on rank 0, and implements `RecordSource`. Only `label_ranks` involves the other ranks.

    Args:
        add_to_record: Takes the record's lines if a driver writes them.
    """

    is_trial = False

    def __init__(
        self, world: World, modules: nn.Module, compression: str | None, add_to_record: Callable[[Line], None] | None
    ) -> None:
        self._world, self._modules, self._method = world, modules, SYNC_METHODS[compression]
        self.writes, self.step = False, 0
        """`step` counts the sums of the gradients, each of which is as a rule followed by an optimizer's step."""
        self.loggers: Sequence[Any] = ()
        self.reference: str | None = None
        self._writer = RecordWriter(lambda: local_log_folder(self.loggers, "lightning_logs"))
        self.recorder = RunRecorder(self, add_to_record or self._writer.add)
        self.said: list[str] = []
        self._metrics: dict[str, Any] = {}
        self._columns: dict[str, list[str]] = {}
        self._batches = 0

    def label_ranks(self, precision: str, slots: Sequence[int], absences: Mapping[RankLabel, str]) -> None:
        """Start a table for the present ranks. `RunRecorder.set_ranks` describes the last two arguments."""
        world, self.writes, self._is_shown = self._world, self._world.rank == 0, False
        own = RankLabel(world.rank, socket.gethostname(), str(world.device), precision)
        self.labels = world.channel.exchange("starting", own)
        self._table = RankTable(self.labels, lambda: self._columns)
        self._table.absent = list(absences)
        self.recorder.set_ranks(self.labels, slots, world.backend, absences)

    def say(self, message: str) -> None:
        """Show ``message``, unless this run already has."""
        if message not in self.said:
            self.said.append(message)
            self.recorder.note(message)
            self._print(f"hetero: {message}")

    def on_owners(self, available: Sequence[int], owned: Sequence[int]) -> None:
        self._columns = sharding_columns(available, owned)
        self.recorder.set_owners(owned)

    def on_log(self, metrics: Mapping[str, Any]) -> None:
        self._metrics |= {name: each.detach() if isinstance(each, Tensor) else each for name, each in metrics.items()}

    def show_reference(self, step: Step, reference: str) -> None:
        """Print the table at the first step, and again if the ranks or the reference have changed."""
        if step.plan and (reference != self.reference or not self._is_shown):
            self._is_shown = True
            is_alone, is_again, self.reference = self._world.size == 1, self.reference is not None, reference
            connection, note = ("", "") if is_alone else (f", over {self._world.backend}", reference_note(reference))
            self._print(self._table.start(step.plan.batch_sizes, connection, is_again, note=note))

    def on_step(self, step: Step | None, timings: Sequence[StepTiming], is_balanced: bool) -> None:
        self._batches += 1
        self.recorder.record(step.plan if step else None, step.balancer if step and is_balanced else None, timings)
        if step and step.plan and is_balanced and self._is_shown:
            samples, times = [each.samples for each in timings], [each.timing for each in timings]
            self._print(self._table.record(step.plan.batch_sizes, samples, times))

    def end(self, error: BaseException | None) -> None:
        self.recorder.end_training()
        self._writer.end(error, is_fit=self.writes and len(self._modules._modules) > 0)

    def metrics(self) -> dict[str, Any]:
        return self._metrics

    def bytes_per_batch(self) -> float:
        return self._method.bytes_per_step(self._modules) * min((self.step or 1) / (self._batches or 1), 1)

    def _print(self, text: str | None) -> None:
        if text and self.writes:
            print(text)
