"""The exchange that carries logged values and flags, along with whatever a step has to say."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torchmetrics import Metric

from lightning_hetero import compat
from lightning_hetero.comm.channel import Channel, Pending
from lightning_hetero.devices import device_for
from lightning_hetero.sync.logs import Entry, Logs
from lightning_hetero.sync.metrics import Metrics
from lightning_hetero.sync.weights import Stake

T = TypeVar("T")


class _Report(NamedTuple, Generic[T]):
    entries: list[Entry]
    stake: Stake | None
    stop: bool
    sigterm: bool
    validate: bool
    extra: T


class Reports:
    """Any rank may log or ask to stop at any time. All ranks act on it together, at the next exchange.

    Args:
        whereabouts: Gives the real samples behind a value logged now, and whether a step is running.
    """

    def __init__(
        self,
        trainer: compat.Trainer,
        channel: Channel,
        metrics: Metrics,
        summed: bool,
        whereabouts: Callable[[], tuple[int, bool]],
    ) -> None:
        self.validation_is_due = False
        self.sigterm = False
        """Set by this rank's signal handler."""
        self.terminated_by: int | None = None
        self._trainer, self._channel, self._metrics, self._whereabouts = (
            trainer,
            channel,
            metrics,
            whereabouts,
        )
        self._logs = Logs(self._find_metric, summed)
        self._logged_metrics: dict[str, Metric] = {}
        self._stop_agreed = False
        self._stop_wanted = False
        self._closing: tuple[Pending[tuple[list[Entry], bool]], Any] | None = None

    def log(self, hook: str, name: str, value: Any, batch_size: int | None, options: dict[str, Any]) -> None:
        samples, in_step = self._whereabouts()
        batch_size = None if batch_size is None else int(batch_size)
        state = None
        if isinstance(value, Metric):
            self._logged_metrics[options["metric_attribute"]] = value
            state = self._metrics.batch_state(value) if options["on_step"] else None
            value = value._forward_cache if options["on_step"] else None
        elif not in_step:
            # This rank's own value stands in until the exchange, for a hook that reads back what it logs.
            compat.write_log(compat.current_results(self._trainer), hook, name, value.detach(), 1, options)
        self._logs.hold(Entry(hook, name, options, value, batch_size, samples, in_step, state))

    def exchange(self, purpose: str, extra: T, stake: Stake | None = None) -> list[T]:
        """Swap ``extra`` with every rank, and act on what all have logged or asked for. Blocks."""
        self._finish_closing()
        trainer = self._trainer
        stop = trainer.should_stop or self._stop_wanted
        own = _Report(self._logs.take(), stake, stop, self.sigterm, compat.validation_time_has_come(trainer), extra)
        reports = self._channel.exchange(purpose, own)
        self._write(
            compat.current_results(trainer),
            [each.entries for each in reports],
            [each.stake for each in reports],
        )
        trainer.should_stop = self._stop_agreed = any(each.stop for each in reports)
        self._stop_wanted = False
        self.validation_is_due = reports[0].validate
        if signalled := [rank for rank, each in enumerate(reports) if each.sigterm]:
            self.terminated_by = signalled[0]
            compat.deliver_sigterm(trainer)
        return [each.extra for each in reports]

    def close_step(self) -> None:
        """Swap what was logged or asked for after a training step's exchange.

        Waiting here would hold the fast rank up for the slow rank's optimizer, so a rank waits only
        if it needs the answer now. Otherwise it collects it at the next exchange.
        """
        trainer = self._trainer
        entries, stop = self._logs.take(), trainer.should_stop and not self._stop_agreed
        pending = self._channel.post("ending a training step", (entries, stop))
        self._closing = (pending, compat.current_results(trainer))
        if entries or stop or (trainer.loggers and compat.writes_logs_now(trainer)):
            self._finish_closing()
        if stop:
            self._stop_agreed = all(stop for _, stop in pending.result())
            # A rank that did not ask has already gone on, so all stop after the next exchange.
            trainer.should_stop, self._stop_wanted = self._stop_agreed, not self._stop_agreed

    def _finish_closing(self) -> None:
        if self._closing is not None:
            (pending, results), self._closing = self._closing, None
            entries = [entries for entries, _ in pending.result()]
            self._write(results, entries, [None] * len(entries))

    def _write(self, results: Any, entries: list[list[Entry]], stakes: list[Stake | None]) -> None:
        merged = self._logs.merge(entries, stakes)
        for entry, _, _ in merged:
            if not entry.in_step:
                compat.forget_log(results, entry.hook, entry.name)
        device = self._trainer.lightning_module.device
        for entry, value, batch_size in merged:
            if value is not None and not isinstance(value, torch.Tensor | dict):
                double = entry.options["double"] and device_for(device).has(torch.float64)
                # `torch.tensor` would wait for the device's queue.
                value = torch.full((), value, dtype=torch.float64 if double else torch.float32, device=device)
            if attribute := entry.options["metric_attribute"]:
                metric = self._find_metric(attribute)
                metric._forward_cache, value = value, metric
            compat.write_log(results, entry.hook, entry.name, value, batch_size, entry.options)

    def _find_metric(self, attribute: str) -> Metric:
        metric = self._logged_metrics.get(attribute)
        return self._trainer.lightning_module.get_submodule(attribute) if metric is None else metric
