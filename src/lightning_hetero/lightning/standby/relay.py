"""Forwards logged metrics, printed text, progress and the record to rank 0 while it sits out."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_hetero.launchers.job_membership import JobMembership, Message
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.monitor.record import Line

_PROGRESS_INTERVAL = 0.25  # Seconds.


class RankZeroRelay:
    """Sends the leader's logged rows, messages and progress to rank 0. No method blocks.

    Args:
        show: Prints a text on rank 0.
        record: Adds a line to the record on rank 0.
    """

    def __init__(
        self, trainer: Trainer, membership: JobMembership, show: Callable[[str], None], record: Callable[[Line], None]
    ) -> None:
        self._trainer, self._membership, self._show, self._record = trainer, membership, show, record
        self._patches, self._progress_sent = ExitStack(), -math.inf
        self.is_sending = False

    def update(self) -> None:
        """Start or stop sending, after a change of ranks."""
        membership = self._membership
        self.close()
        if 0 in membership.absent and membership.slot == membership.present[0]:
            self.is_sending = True
            self._patches.enter_context(patches.intercept_output(self._trainer, self._send_row, self.show))

    def close(self) -> None:
        self.is_sending = False
        self._patches.close()

    def show(self, text: str) -> None:
        self._membership.send(0, {"text": text}) if self.is_sending else self._show(text)

    def record(self, line: Line) -> None:
        self._membership.send(0, {"line": line}) if self.is_sending else self._record(line)

    def send_progress(self, interval: float = _PROGRESS_INTERVAL) -> None:
        """Move rank 0's progress bar, unless that has been done in the last ``interval`` seconds."""
        if self.is_sending and (now := time.monotonic()) >= self._progress_sent + interval:
            self._progress_sent = now
            self._membership.send(0, {"progress": patches.progress(self._trainer)})

    def handle(self, message: Message) -> None:
        """On rank 0, act on a message that the leader has sent."""
        match message:
            case {"text": text}:
                self._show(text)
            case {"line": line}:
                self._record(line)
            case {"progress": progress}:
                patches.draw_progress(self._trainer, *progress)
            case {"row": [logger, metrics, step]}:
                self._trainer.loggers[logger].log_metrics(metrics, step=step)
                self._trainer.loggers[logger].save()

    def _send_row(self, logger: int, metrics: dict[str, Any], step: int | None) -> None:
        self._membership.send(0, {"row": [logger, dict(metrics), step]})
