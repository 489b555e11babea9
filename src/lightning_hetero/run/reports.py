"""The exchange that carries logged values and flags, along with whatever a step has to say."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torchmetrics import Metric

from lightning_hetero import compat
from lightning_hetero.comm.channel import Channel, Pending
from lightning_hetero.devices import device_for
from lightning_hetero.launch.membership import Membership
from lightning_hetero.sync.logs import Entry, Logs
from lightning_hetero.sync.metrics import Metrics
from lightning_hetero.sync.weights import Stake

T = TypeVar("T")


class _Report(NamedTuple, Generic[T]):
    entries: list[Entry]
    stakes: Sequence[Stake]
    stop: bool
    sigterm: bool
    halt: bool
    arrivals: bool
    requeue: bool
    validate: bool
    extra: T


class Whereabouts(NamedTuple):
    """What stands behind a value that is logged now."""

    samples: int
    in_step: bool = False
    loader: int = 0
    part: int = 0


class Reports:
    """Any rank may log or ask to stop at any time. All ranks act on it together, at the next exchange."""

    def __init__(
        self,
        trainer: compat.Trainer,
        channel: Channel,
        metrics: Metrics,
        summed: bool,
        whereabouts: Callable[[], Whereabouts],
        membership: Membership,
    ) -> None:
        self.validation_is_due = False
        self.sigterm = self.requeue = False
        """Set by this rank's signal handlers."""
        self.requeue_is_due = False
        self.terminated_by: int | None = None
        self.was_halted = False
        """Whether it was a driver that received SIGTERM."""
        self.arrivals_are_due = False
        self.departing: tuple[int, ...] = ()
        """The members that have received SIGTERM, and that the others can do without."""
        self.can_spare: Callable[[int], bool] = lambda _: False
        """Whether the fit can go on with so many fewer ranks."""
        self._trainer, self._channel, self._metrics = trainer, channel, metrics
        self._whereabouts, self._membership = whereabouts, membership
        self._logs = Logs(self._find_metric, summed)
        self._logged_metrics: dict[str, Metric] = {}
        self._stop_agreed = False
        self._stop_wanted = False
        self._closing: tuple[Pending[tuple[list[Entry], bool]], Any] | None = None

    def log(self, hook: str, name: str, value: Any, batch_size: int | None, options: dict[str, Any]) -> None:
        where = self._whereabouts()
        if options.pop("rank_zero_only") and not isinstance(value, Metric):
            if self._channel.rank:
                return
            where, options["sync_dist"] = where._replace(samples=where.samples or 1), False
        batch_size = None if batch_size is None else int(batch_size)
        states = []
        if isinstance(value, Metric):
            self._logged_metrics[options["metric_attribute"]] = value
            states = self._metrics.batch_states(value, not where.part) if options["on_step"] else []
            value = value._forward_cache if options["on_step"] else None
        elif not where.in_step:
            # This rank's own value stands in until the exchange, for a hook that reads back what it logs.
            compat.write_log(compat.current_results(self._trainer), hook, name, value.detach(), 1, options)
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = device_for(value.device).read_later(value)
        self._logs.held.append(Entry(hook, name, options, value, batch_size, *where, states))

    def read_back(self, read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Read ``callback_metrics``, which must show what has just been logged.

        As under "ddp", that is a collective if it was logged with ``sync_dist``, and otherwise this rank's own value.
        """
        training = self._trainer.training
        shown = [each for each in self._logs.held if not each.in_step or (training and each.options["on_step"])]
        if any(each.options["sync_dist"] and not each.options["metric_attribute"] for each in shown):
            self.exchange("reading callback_metrics after a value was logged with sync_dist", None)
            return read()
        metrics = read()
        for entry in shown:
            if entry.in_step and callable(entry.value):
                names = [entry.name, f"{entry.name}_step"] if entry.options["on_epoch"] else [entry.name]
                metrics.update(dict.fromkeys(names, self._as_tensor(entry.value(), entry)))
        return metrics

    def savepoint(self) -> Callable[[], None]:
        """The result drops what has been logged since this call."""
        held, count = self._logs.held, len(self._logs.held)
        return lambda: held.__delitem__(slice(count, None))

    def long_savepoint(self) -> Callable[[], None]:
        """The result also forgets what has been exchanged since this call."""
        held, closing, stops = list(self._logs.held), self._closing, (self._stop_agreed, self._stop_wanted)

        def take_back() -> None:
            self._logs.held, self._closing, (self._stop_agreed, self._stop_wanted) = list(held), closing, stops

        return take_back

    def regroup(self) -> None:
        """Take rank 0's view of the logged values' weights, which a new rank has not seen. Blocks."""
        self._logs.sizings = self._channel.broadcast("taking up the logs", self._logs.sizings)
        self.arrivals_are_due, self.departing = False, ()

    def exchange(self, purpose: str, extra: T, stakes: Sequence[Stake] = ()) -> list[T]:
        """Swap ``extra`` with every rank, and act on what all have logged or asked for. Blocks."""
        self._finish_closing()
        trainer = self._trainer
        stop = trainer.should_stop or self._stop_wanted
        validate = compat.validation_time_has_come(trainer)
        signals = (self.sigterm, self._membership.must_stop, self._membership.has_arrivals, self.requeue)
        own = _Report(self._logs.take(), stakes, stop, *signals, validate, extra)
        reports = self._channel.exchange(purpose, own)
        self._write(
            compat.current_results(trainer),
            [each.entries for each in reports],
            [each.stakes for each in reports],
        )
        trainer.should_stop = self._stop_agreed = any(each.stop for each in reports)
        self._stop_wanted = False
        self.validation_is_due = reports[0].validate
        self.requeue_is_due = any(each.requeue for each in reports)
        self.arrivals_are_due = any(each.arrivals for each in reports)
        if signalled := [rank for rank, each in enumerate(reports) if each.sigterm or each.halt]:
            self.was_halted = any(each.halt for each in reports)
            if self.can_spare(len(signalled)) and not self.was_halted:
                self.departing = tuple(self._membership.lineup.numbers[rank] for rank in signalled)
            else:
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
            if any(entries := [entries for entries, _ in pending.result()]):
                self._write(results, entries, [()] * len(entries))

    def _write(self, results: Any, entries: list[list[Entry]], stakes: Sequence[Sequence[Stake]]) -> None:
        merged = self._logs.merge(entries, stakes)
        for entry, _, _ in merged:
            if not entry.in_step:
                compat.forget_log(results, entry.hook, entry.name)
        for entry, value, batch_size in merged:
            if value is not None and not isinstance(value, torch.Tensor | dict):
                value = self._as_tensor(value, entry)
            if attribute := entry.options["metric_attribute"]:
                metric = self._find_metric(attribute)
                metric._forward_cache, value = value, metric
            compat.write_log(results, entry.hook, entry.name, value, batch_size, entry.options)

    def _as_tensor(self, value: float, entry: Entry) -> torch.Tensor:
        device = self._trainer.strategy.root_device
        double = entry.options["double"] and device_for(device).has(torch.float64)
        # `torch.tensor` would wait for the device's queue.
        return torch.full((), value, dtype=torch.float64 if double else torch.float32, device=device)

    def _find_metric(self, attribute: str) -> Metric:
        metric = self._logged_metrics.get(attribute)
        return self._trainer.lightning_module.get_submodule(attribute) if metric is None else metric
