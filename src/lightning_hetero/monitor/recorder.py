"""Builds a run's record from its events and from its steps, which are summed over intervals of about a second."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

from typing_extensions import override

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.plan import Plan, apportion
from lightning_hetero.balance.planner import slowest_seconds
from lightning_hetero.base.state import Stateful
from lightning_hetero.monitor.record import Line, event, heartbeat
from lightning_hetero.monitor.step_timing import StepTiming, stall
from lightning_hetero.monitor.table import RankLabel

_INTERVAL, _INTERVAL_PER_RANK = 1.0, 0.01  # Seconds. Writing an interval takes longer with more ranks.
_MAX_METRICS, _MAX_NAME_LENGTH = 256, 100


class RecordSource(Protocol):
    """What `RunRecorder` needs to know from the framework. No method blocks."""

    @property
    def step(self) -> int:
        """The number of optimizer steps so far."""

    @property
    def writes(self) -> bool:
        """Whether this rank writes the record."""

    @property
    def is_trial(self) -> bool:
        """Whether the present steps are not part of the training, as a tuner's are not."""

    def metrics(self) -> Mapping[str, Any]:
        """Return the latest value of everything that the user has logged."""

    def bytes_per_batch(self) -> float:
        """Return the bytes of gradients that are summed for each global batch, on average."""


class RunRecorder(Stateful):
    """Sums the same intervals on every rank, and writes them on whichever is rank 0. No method blocks.

    Args:
        add: Appends a line to the record.
    """

    def __init__(self, source: RecordSource, add: Callable[[Line], None]) -> None:
        self._source, self.add = source, add
        self.steps_per_round: Callable[[], int] = lambda: 1
        self._names: list[str] = []
        self._ranks_line: Line = {}
        self._plan: Plan | None = None
        self._balancer: Balancer | None = None
        self._slowdowns: dict[str, float | None] = {}
        self._has_trained = self._has_diverged = self._has_new_ranks = False
        self._reports, self._payload = 0, 0.0
        self._start_interval()

    def start(self) -> None:
        """Create the record, so that it shows a run that has yet to take its first step."""
        if not self._source.is_trial:
            self._write(heartbeat())

    def set_ranks(
        self, labels: Sequence[RankLabel], slots: Sequence[int], backend: str, absent: Mapping[RankLabel, str]
    ) -> None:
        """Start an interval with a new set of ranks.

        Args:
            slots: The ranks' numbers that stay the same when ranks change.
            absent: The ranks that sit out, numbered by their slots, each with the reason.
        """
        self.flush()
        names = [_name(label._replace(rank=slot)) for slot, label in zip(slots, labels, strict=True)]
        if self._plan is not None and set(names) != set(self._names):
            changes = [f"without rank {name}" for name in self._names if name not in names]
            changes += [f"with rank {name}" for name in names if name not in self._names]
            self.note(f"going on {', '.join(changes)}", "ranks")
        self._names, self._slowdowns, self._has_new_ranks = names, dict.fromkeys(["equal", "alone"]), True
        self._ranks_line = {
            "kind": "ranks",
            "backend": backend,
            "precisions": {name: label.precision for name, label in zip(names, labels, strict=True)},
            "absent": {_name(label): reason for label, reason in absent.items()},
        }
        self._start_interval()

    def set_owners(self, owned: Sequence[int]) -> None:
        """Note how many bytes of the optimizer's state each rank owns."""
        # A rank may have been lost since `set_ranks`. The owners are planned again after the next call of that.
        if len(owned) == len(self._names):
            self._ranks_line = self._ranks_line | {"optimizer_bytes": dict(zip(self._names, owned, strict=True))}
            self._has_new_ranks = True

    @override
    def before_ranks_leave(self, is_leaving: bool) -> None:
        self.flush()

    @override
    def transfer_state(self) -> list[str]:
        self.flush()
        return self._names

    @override
    def finish_transfer(self, state: list[str]) -> None:
        self._names = state

    def note(self, text: str, topic: str = "message") -> None:
        self._write(event(topic, text, self._source.step))

    def record(self, plan: Plan | None, balancer: Balancer | None, step_timings: Sequence[StepTiming]) -> None:
        if self._source.is_trial:
            return
        if self._has_new_ranks:
            self._write(self._ranks_line)
            self._has_new_ranks = False
        if plan != self._plan and plan is not None:
            self.note(f"the plan is {list(plan.batch_sizes)}", "plan")
        self._plan, self._balancer, self._has_trained = plan, balancer, True
        stalled, self._reports = stall(step_timings), self._reports + 1
        if self._reports == 1 and self._source.writes:
            # Between steps, reading the parameters could wait for weights that are in flight.
            self._payload = self._source.bytes_per_batch() if len(self._names) > 1 else 0
        for sums, (samples, timing, _, memory, steps) in zip(self._sums, step_timings, strict=True):
            sums[0] += steps
            sums[1] += samples
            sums[2] += timing.loading
            sums[3] += timing.working - timing.loading
            sums[4] += stalled
            sums[5] += timing.waiting - stalled
            sums[6] = max(sums[6], memory / 1e6)

    def end_step(self, losses: Sequence[float]) -> None:
        for loss in losses:
            self._losses.append(loss)
            if not (math.isfinite(loss) or self._has_diverged or self._source.is_trial):
                self._has_diverged = True
                self.note(f"the loss is {loss}, for the first time")
        if sum(self._sums[0][2:6]) >= _INTERVAL + _INTERVAL_PER_RANK * len(self._sums):
            self.flush()

    def end_training(self) -> None:
        """Write the last interval, and then the final metrics, since a validation may have followed that interval."""
        self.flush()
        if self._has_trained:
            self._write({"kind": "result", "metrics": self._metrics()})

    def flush(self) -> None:
        if self._sums and self._sums[0][0] and self._source.writes:
            self.add(self._interval_line())
        self._start_interval()

    def _start_interval(self) -> None:
        self._sums: list[list[float]] = [[0] * 7 for _ in self._names]
        """By rank: steps, samples, seconds loading, computing, waiting for the link and for ranks, and peak MB."""
        self._losses: list[float] = []
        self._reports = 0

    def _write(self, line: Line) -> None:
        if self._source.writes:
            self.add(line)

    def _interval_line(self) -> Line:
        steps, finite = self._sums[0][0], list(filter(math.isfinite, self._losses))
        self._estimate_slowdowns(self._sums[0][4] / self._reports)
        return {
            "kind": "spell",
            "step": self._source.step,
            "steps": steps,
            "seconds": round(sum(sum(each[2:6]) for each in self._sums) / len(self._sums), 5),
            "loss": _json_number(sum(finite) / len(finite)) if finite else None,
            "not_finite": dict(Counter(str(each) for each in self._losses if not math.isfinite(each))),
            **self._slowdowns,
            "round": self.steps_per_round(),
            "bytes": round(steps * self._payload / self.steps_per_round()),
            "metrics": self._metrics(),
            "ranks": {name: [round(x, 5) for x in each] for name, each in zip(self._names, self._sums, strict=True)},
        }

    def _metrics(self) -> dict[str, float | None]:
        metrics = islice(self._source.metrics().items(), _MAX_METRICS)
        return {name[:_MAX_NAME_LENGTH]: _json_number(value) for name, value in metrics}

    def _estimate_slowdowns(self, stalled: float) -> None:
        """Estimate how many times as long a step would take if split equally, and on the fastest rank alone."""
        if (balancer := self._balancer) and len(balancer.sizes) == len(self._names) and (costs := balancer.costs()):
            equal, planned = (
                slowest_seconds(costs, sizes, balancer.minimum, balancer.idles) + stalled
                for sizes in (apportion(balancer.total, [1] * len(costs), balancer.minimum), balancer.sizes)
            )
            alone = min(cost.seconds(balancer.total) for cost in costs)
            self._slowdowns = {"equal": _json_number(equal / planned), "alone": _json_number(alone / planned)}


def _name(label: RankLabel) -> str:
    return f"{label.rank} {label.host} {label.device}"


def _json_number(value: Any) -> float | None:
    """Round a scalar for JSON, which has no NaN. Return ``None`` for anything but a finite scalar."""
    is_scalar = isinstance(value, int | float) or (hasattr(value, "numel") and value.numel() == 1)
    return float(f"{float(value):.6g}") if is_scalar and math.isfinite(value) else None
