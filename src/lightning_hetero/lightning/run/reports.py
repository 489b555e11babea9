"""The exchange between ranks that carries logged values and stop requests, along with a step's own data."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torchmetrics import MeanMetric, Metric
from typing_extensions import override

from lightning_hetero.base.state import Rollback, Scope, Stateful
from lightning_hetero.comm.channel import Channel, PendingExchange
from lightning_hetero.devices import device_for
from lightning_hetero.elastic.membership import Membership
from lightning_hetero.engine.call import StepCall, TracedScalar
from lightning_hetero.engine.logs import LogBuffer, LogContext, LogEntry, MergedLog
from lightning_hetero.engine.trace import Tracer
from lightning_hetero.engine.weights import LossWeight
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.metrics.sync import MetricSync
from lightning_hetero.parallel.drift import RandomDraws

T = TypeVar("T")

_MEAN = "MeanMetric"
_MEAN_OPTIONS = {"reduce_fx": "mean", "metric_attribute": None, "on_step": False, "sync_dist": False}


class _RankReport(NamedTuple, Generic[T]):
    entries: list[LogEntry]
    losses: Sequence[LossWeight]
    stop: bool
    sigterm: bool
    driver_sigterm: bool
    arrivals: bool
    requeue: bool
    interrupt: bool
    validate: bool
    extra: T


class StepExchange(Stateful):
    """Buffers what any rank logs or asks for, at any time, until all ranks act on it at the next `exchange`."""

    def __init__(
        self,
        trainer: Trainer,
        channel: Channel,
        metrics: MetricSync,
        summed: bool,
        log_context: Callable[[], tuple[LogContext, StepCall | None]],
        membership: Membership,
    ) -> None:
        self.validation_is_due = False
        self.sigterm = self.requeue = False
        self.requeue_is_due = self.interrupt_is_due = self._interrupt = False
        self.terminated_by: int | None = None
        self.driver_got_sigterm = False
        """Whether it was a driver that received SIGTERM."""
        self.arrivals_are_due = False
        self.departing: tuple[int, ...] = ()
        """The members that have received SIGTERM, and that the others can do without."""
        self.can_spare: Callable[[Sequence[int]], bool] = lambda _: False
        """Returns whether the fit can go on without the given ranks."""
        self.losses: list[LossWeight] = []
        """The loss weights of this rank's micro-batches whose logged values are buffered."""
        self.at_own_pace = False
        """Whether the ranks are running different numbers of batches, so that a step can make no exchange."""
        self.takes_local_steps = False
        """Whether the ranks take local steps."""
        self._late_logs: dict[int, int] = {}
        """Maps the position of each step whose logging is deferred to its step number for the loggers."""
        self._unwritten: tuple[Any, list[_RankReport[Any]]] | None = None
        self._trainer, self._channel, self._metrics = trainer, channel, metrics
        self._log_context, self._membership = log_context, membership
        self.logs = LogBuffer(self._find_metric, summed)
        self._hook_tracer: Tracer | None = None
        self._means: WeakValueDictionary[int, MeanMetric] = WeakValueDictionary()
        metrics.on_mean = self._note_mean
        self._logged_metrics: dict[str, Metric] = {}
        self._stop_agreed = False
        self._stop_wanted = False
        self._closing: tuple[PendingExchange[tuple[list[LogEntry], bool, RandomDraws]], Any] | None = None

    def note_signal(self, name: str) -> None:
        """Have the next exchange carry a "sigterm", a "requeue" or an "interrupt". Any thread may call this."""
        self.sigterm |= name == "sigterm"
        self.requeue |= name == "requeue"
        self._interrupt |= name == "interrupt"

    def log(self, hook: str, name: str, value: Any, batch_size: int | None, options: dict[str, Any]) -> None:
        """Buffer a value from ``self.log`` until the next exchange."""
        where, call = self._log_context()
        is_local = options.pop("rank_zero_only") and not isinstance(value, Metric)
        if is_local:
            if self._channel.rank:
                return
            where, options["sync_dist"] = where._replace(samples=where.samples or 1), False
        batch_size = (call.rows if call else None) if batch_size is None else int(batch_size)
        states = []
        if isinstance(value, Metric):
            self._logged_metrics[options["metric_attribute"]] = value
            if not options["on_step"]:
                value = None
            elif given := self._scalar_passed_to(value, where):
                value = given
            else:
                states, value = self._metrics.batch_states(value, not where.part), value._forward_cache
        elif not where.in_step:
            # This rank's own value stands in until the exchange, for a hook that reads back what it logs.
            patches.write_log(patches.current_results(self._trainer), hook, name, value.detach(), 1, options)
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = TracedScalar(value, options["reduce_fx"], batch_size)
            if call and not (is_local or options["metric_attribute"]):
                call.note(name, value)
            elif self._hook_tracer and options["reduce_fx"] == "mean" and not (is_local or options["metric_attribute"]):
                value.read_as_written(self._hook_tracer)
        self.logs.held.append(LogEntry(hook, name, options, value, batch_size, where, states))

    @contextmanager
    def tracing_hook(self) -> Iterator[None]:
        """Trace a batch hook, so that what it logs about its rank's slice can be combined across ranks."""
        try:
            with Tracer(None) as self._hook_tracer:
                yield
        finally:
            self._hook_tracer = None

    @property
    def logs_each_step(self) -> bool:
        """Whether a buffered value was logged with ``on_step=True``."""
        return any(each.options["on_step"] for each in self.logs.held)

    def read_back(self, read: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Read ``callback_metrics``, which must show what has just been logged.

        As under "ddp", this blocks for all ranks if a value has ``sync_dist``. Otherwise it shows this rank's own.
        """
        training = self._trainer.training
        shown = [each for each in self.logs.held if not each.where.in_step or (training and each.options["on_step"])]
        synced = [each for each in shown if each.options["sync_dist"] and not each.options["metric_attribute"]]
        if any(not (each.where.in_step and (self.at_own_pace or self.takes_local_steps)) for each in synced):
            self.exchange("reading callback_metrics after a value was logged with sync_dist", None)
            return read()
        metrics = read()
        for entry in shown:
            if entry.where.in_step and isinstance(entry.value, TracedScalar):
                names = [entry.name, f"{entry.name}_step"] if entry.options["on_epoch"] else [entry.name]
                # Under local steps, a decision that rests on a rank's own value would differ between the ranks.
                for name in [each for each in names if not (self.takes_local_steps and each in metrics)]:
                    metrics[name] = self._as_tensor(entry.value.read(), entry)
        return metrics

    @override
    def savepoint(self, scope: Scope) -> Rollback:
        """Return a rollback that drops what is logged from here on and, across steps, also what is exchanged."""
        if not scope.spans_steps:
            return partial(self.logs.held.__delitem__, slice(len(self.logs.held), None))
        held, closing, stops = list(self.logs.held), self._closing, (self._stop_agreed, self._stop_wanted)

        def rollback() -> None:
            self.losses, self._unwritten = [], None
            self.logs.held, self._closing, (self._stop_agreed, self._stop_wanted) = list(held), closing, stops

        return rollback

    @override
    def on_ranks_changed(self, is_new: bool) -> None:
        """Broadcast how rank 0 weights the logged values, which a new rank has not seen. Blocks for all ranks."""
        self.logs.first_logs = self._channel.broadcast(
            "synchronising logs after a change of ranks", self.logs.first_logs
        )
        self.arrivals_are_due, self.departing = False, ()

    def exchange(self, purpose: str, extra: T, write: bool = True) -> list[T]:
        """All-gather ``extra``, and act on what any rank has logged or asked for. Blocks until all ranks call it.

        Args:
            write: Whether to log the values now. Otherwise `write` must follow.
        """
        self._finish_closing()
        trainer = self._trainer
        stop = trainer.should_stop or self._stop_wanted
        validate = patches.validation_interval_elapsed(trainer)
        signals = (
            self.sigterm,
            self._membership.must_stop,
            self._membership.has_arrivals,
            self.requeue,
            self._interrupt,
        )
        own, self.losses = _RankReport(self.logs.take(), self.losses, stop, *signals, validate, extra), []
        reports = self._channel.exchange(purpose, own)
        self._unwritten = (patches.current_results(trainer), reports)
        if write:
            self.write()
        trainer.should_stop = self._stop_agreed = any(each.stop for each in reports)
        self._stop_wanted = False
        self.validation_is_due = reports[0].validate
        self.requeue_is_due = any(each.requeue for each in reports)
        self.interrupt_is_due = any(each.interrupt for each in reports)
        self.arrivals_are_due = any(each.arrivals for each in reports)
        if signalled := [rank for rank, each in enumerate(reports) if each.sigterm or each.driver_sigterm]:
            self.driver_got_sigterm = any(each.driver_sigterm for each in reports)
            if self.can_spare(signalled) and not self.driver_got_sigterm:
                self.departing = tuple(self._membership.quorum.numbers[rank] for rank in signalled)
            else:
                self.terminated_by = signalled[0]
                patches.deliver_sigterm(trainer)
        return [each.extra for each in reports]

    def write(self, include_step: bool = True) -> None:
        """Log the values from the latest exchange. Without ``include_step``, log only those from hooks."""
        if self._unwritten is not None:
            (results, reports), self._unwritten = self._unwritten, None
            entries = [[one for one in each.entries if include_step or not one.where.part] for each in reports]
            self._write(results, entries, [each.losses for each in reports])
            self._log_late(results, math.inf)

    def defer_logging(self, position: int) -> None:
        """Have the loggers get this local step's values once the ranks have exchanged them."""
        if patches.writes_logs_now(self._trainer):
            self._late_logs[position] = patches.logging_step(self._trainer)

    def defer_stop(self) -> None:
        """Hold back this rank's ``should_stop`` inside a window, until all ranks act on it at the next exchange."""
        if self._trainer.should_stop and not self._stop_agreed:
            self._trainer.should_stop, self._stop_wanted = False, True

    def close_step(self, draws: RandomDraws) -> list[RandomDraws]:
        """Send what was logged or asked for after a training step's exchange. All ranks call this.

        Waiting here would hold the fast rank up for the slow rank's optimizer, so a rank waits only
        if it needs the answer now. Otherwise it collects it at the next exchange.

        Return every rank's ``draws``, or only this rank's if it has drawn nothing.
        """
        trainer = self._trainer
        entries, stop = self.logs.take(), trainer.should_stop and not self._stop_agreed
        pending = self._channel.post("ending a training step", (entries, stop, draws))
        self._closing = (pending, patches.current_results(trainer))
        if entries or stop or (trainer.loggers and patches.writes_logs_now(trainer)):
            self._finish_closing()
        if stop:
            self._stop_agreed = all(stop for _, stop, _ in pending.result())
            # A rank that did not ask has already gone on, so all stop after the next exchange.
            trainer.should_stop, self._stop_wanted = self._stop_agreed, not self._stop_agreed
        return [each for _, _, each in pending.result()] if draws else [draws]

    def _note_mean(self, metric: MeanMetric, value: Any, weight: float) -> None:
        """Treat a slice's update of a `MeanMetric` as a logged value, so that the metric can be corrected later."""
        where, call = self._log_context()
        if call and call.tracer:
            call.note(_MEAN, number := TracedScalar(torch.as_tensor(value)))
            self._means[id(metric)] = metric
            options = {**_MEAN_OPTIONS, "given": (self._channel.rank, id(metric), weight)}
            self.logs.held.append(LogEntry(_MEAN, _MEAN, options, number, None, where, []))

    def _scalar_passed_to(self, metric: Metric, where: LogContext) -> Any:
        """Return the number that this call of the step has passed to a `MeanMetric`, if it has passed exactly one."""
        means = (each for each in self.logs.held if each.hook == _MEAN and each.where == where)
        given = [each.value for each in means if each.options["given"][1] == id(metric)]
        return given[0] if len(given) == 1 else None

    def _correct_means(self, merged: MergedLog) -> None:
        for entry in merged.entries:
            rank, key, weight = entry.options["given"]
            if rank == self._channel.rank and key in self._means:
                self._metrics.correct_mean(self._means[key], entry.value, weight, merged.value)

    def _finish_closing(self) -> None:
        """Wait for the exchange that `close_step` started, and log its values."""
        if self._closing is not None:
            (pending, results), self._closing = self._closing, None
            if any(entries := [entries for entries, _, _ in pending.result()]):
                self._write(results, entries, [()] * len(entries))

    def _write(self, results: Any, entries: list[list[LogEntry]], losses: Sequence[Sequence[LossWeight]]) -> None:
        merged = self.logs.merge(entries, losses)
        for entry, *_ in merged:
            if not entry.where.in_step:
                patches.forget_log(results, entry.hook, entry.name)
        for each in merged:
            entry, value, batch_size, _ = each
            self._log_late(results, entry.where.position)
            if entry.hook == _MEAN:
                self._correct_means(each)
                continue
            if value is not None and not isinstance(value, torch.Tensor | dict):
                value = self._as_tensor(value, entry)
            if attribute := entry.options["metric_attribute"]:
                metric = self._find_metric(attribute)
                metric._forward_cache, value = value, metric
            patches.write_log(results, entry.hook, entry.name, value, batch_size, entry.options)

    def _log_late(self, results: Any, before: float) -> None:
        """Send the loggers the values of the deferred steps ``before`` this position, which have all been written."""
        for position in [each for each in self._late_logs if each < before]:
            patches.log_step(self._trainer, results, self._late_logs.pop(position))

    def _as_tensor(self, value: float, entry: LogEntry) -> torch.Tensor:
        device = self._trainer.strategy.root_device
        double = entry.options["double"] and device_for(device).has(torch.float64)
        # `torch.tensor` would wait for the device's queue.
        return torch.full((), value, dtype=torch.float64 if double else torch.float32, device=device)

    def _find_metric(self, attribute: str) -> Metric:
        metric = self._logged_metrics.get(attribute)
        metric = self._trainer.lightning_module.get_submodule(attribute) if metric is None else metric
        # The metric is about to hold other ranks' states for a moment, and no savepoint may capture those.
        self._metrics.save_before_change(metric)
        return metric
