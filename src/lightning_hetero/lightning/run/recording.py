"""Builds a fit's record from its events and from its steps, which are summed over intervals of about a second."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from typing_extensions import override

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.plan import Plan, apportion
from lightning_hetero.balance.planner import slowest_seconds
from lightning_hetero.base.log import logger
from lightning_hetero.base.state import Stateful
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.loop import PlanInUse
from lightning_hetero.monitor.record import Line, event
from lightning_hetero.monitor.step_timing import StepTiming, stall
from lightning_hetero.monitor.table import RankLabel
from lightning_hetero.parallel.methods import SYNC_METHODS

_INTERVAL, _INTERVAL_PER_RANK = 1.0, 0.01  # Seconds. Writing an interval takes longer with more ranks.
_MAX_METRICS, _MAX_NAME_LENGTH = 16, 100


class RunRecorder(Stateful):
    """Sums the same intervals on every rank, and writes them on whichever is rank 0. No method blocks.

    Args:
        add: Appends a line to the record.
    """

    def __init__(self, trainer: Trainer, add: Callable[[Line], None], compression: str | None) -> None:
        self._trainer, self.add, self._compression = trainer, add, compression
        self.steps_per_round: Callable[[], int] = lambda: 1
        self._names: list[str] = []
        self._ranks_line: Line | None = None
        self._plan: Plan | None = None
        self._balancer: Balancer | None = None
        self._slowdown: float | None = None
        self._has_trained = self._has_diverged = False
        self._reports = self._payload = 0
        self._start_interval()

    def set_ranks(self, labels: Sequence[RankLabel], slots: Sequence[int], backend: str) -> None:
        """Start an interval with a new set of ranks. ``slots`` are numbers that stay the same when ranks change."""
        self.flush()
        names = [f"{slot} {label.host} {label.device}" for slot, label in zip(slots, labels, strict=True)]
        if self._plan is not None and set(names) != set(self._names):
            changes = [f"without {name}" for name in self._names if name not in names]
            changes += [f"with {name}" for name in names if name not in self._names]
            self.note(f"going on {', '.join(changes)}", "ranks")
        self._names, self._slowdown = names, None
        precisions = {name: label.precision for name, label in zip(names, labels, strict=True)}
        self._ranks_line = {"kind": "ranks", "backend": backend, "precisions": precisions}
        self._start_interval()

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
        self._write(event(topic, text, self._trainer.global_step))

    def record(self, planned: PlanInUse, step_timings: Sequence[StepTiming]) -> None:
        if self._is_trial_fit:
            return
        if self._ranks_line:
            self._write(self._ranks_line)
            self._ranks_line = None
        if planned.plan != self._plan and planned.plan is not None:
            self.note(f"the plan is {list(planned.plan.batch_sizes)}", "plan")
        self._plan, self._balancer, self._has_trained = planned.plan, planned.balancer, True
        stalled, self._reports = stall(step_timings), self._reports + 1
        if self._reports == 1 and self._writes:
            # Between steps, reading the parameters could wait for weights that are in flight.
            self._payload = SYNC_METHODS[self._compression].bytes_per_step(self._trainer.lightning_module)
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
            if not (math.isfinite(loss) or self._has_diverged or self._is_trial_fit):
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
        if self._sums and self._sums[0][0] and self._writes:
            self.add(self._interval_line())
        self._start_interval()

    @property
    def _writes(self) -> bool:
        return self._trainer.global_rank == 0 and not self._trainer.strategy.is_joining

    @property
    def _is_trial_fit(self) -> bool:
        """Whether the tuner or ``fast_dev_run`` is running. Both replace the loggers with a ``DummyLogger``."""
        return bool(self._trainer.logger.__class__.__name__ == "DummyLogger")

    def _start_interval(self) -> None:
        self._sums: list[list[float]] = [[0] * 7 for _ in self._names]
        """By rank: steps, samples, seconds loading, computing, waiting for the link and for ranks, and peak MB."""
        self._losses: list[float] = []
        self._reports = 0

    def _write(self, line: Line) -> None:
        if self._writes:
            self.add(line)

    def _interval_line(self) -> Line:
        trainer, steps = self._trainer, self._sums[0][0]
        reductions = steps / trainer.accumulate_grad_batches if len(self._names) > 1 else 0
        return {
            "kind": "spell",
            "step": trainer.global_step,
            "steps": steps,
            "seconds": round(sum(sum(each[2:6]) for each in self._sums) / len(self._sums), 5),
            "loss": _json_number(sum(self._losses) / len(self._losses)) if self._losses else None,
            "equal": self._equal_split_slowdown(self._sums[0][4] / self._reports),
            "bytes": round(reductions * self._payload / self.steps_per_round()),
            "metrics": self._metrics(),
            "ranks": {name: [round(x, 5) for x in each] for name, each in zip(self._names, self._sums, strict=True)},
        }

    def _metrics(self) -> dict[str, float | None]:
        metrics = islice(patches.known_metrics(self._trainer).items(), _MAX_METRICS)
        return {name[:_MAX_NAME_LENGTH]: _json_number(value) for name, value in metrics}

    def _equal_split_slowdown(self, stalled: float) -> float | None:
        """Estimate how many times as long an equally split step would take. Without costs, keep the last value."""
        if (balancer := self._balancer) and len(balancer.sizes) == len(self._names) and (costs := balancer.costs()):
            equal = apportion(balancer.total, [1] * len(costs), balancer.minimum)
            equal_time, planned_time = (
                slowest_seconds(costs, sizes, balancer.minimum, balancer.idles) + stalled
                for sizes in (equal, balancer.sizes)
            )
            self._slowdown = _json_number(equal_time / planned_time)
        return self._slowdown


def record_folder(trainer: Trainer) -> Path | None:
    """Return the folder for the record, without ``trainer.log_dir``, which would wait for the other ranks."""
    if not trainer.loggers and not trainer.checkpoint_callbacks:
        return None
    folders = [each for logger in trainer.loggers for each in (logger.log_dir, logger.save_dir)]
    for folder in [*folders, trainer.default_root_dir]:
        if isinstance(folder, str | Path) and "://" not in str(folder):
            return Path(folder).absolute()
    logger.warning("this run keeps no record, since none of its log folders is on a local disk.")
    return None


def _json_number(value: Any) -> float | None:
    """Round a scalar for JSON, which has no NaN. Return ``None`` for anything but a finite scalar."""
    is_scalar = isinstance(value, int | float) or (hasattr(value, "numel") and value.numel() == 1)
    return float(f"{float(value):.6g}") if is_scalar and math.isfinite(value) else None
