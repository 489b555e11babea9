"""This module makes a script's Trainer time a short fit, write no files, and end the script."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hetero_cli.trials import quiet
from hetero_cli.trials.running import TrialFinished
from lightning_hetero.lightning.run.loop import PlanInUse
from lightning_hetero.monitor.step_timing import StepTiming, duration

_STEPS_ALONE, _STEPS_BALANCING = 3, 10  # This many steps warm up, and at least as many are timed.


class TrialTimer(quiet.QuietCallback):
    """This ``Callback`` mixin times a fit. It uses the timings that ranks exchange, so all stop at the same step.

    Args:
        notes: This machine's earlier results. The trial's result holds the notes of all machines.
    """

    def __init__(self, seconds: float, is_equal: bool, notes: list[Any], folder: str) -> None:
        super().__init__(folder)
        self._seconds, self._is_equal, self._notes = seconds, is_equal, notes
        self._timings: list[Sequence[StepTiming]] = []
        self._spent = 0.0
        self._min_steps = self._warm_ups = 0
        self._first_timed: int | None = None
        """The first step after the warm-up has this index."""

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        super().setup(trainer)
        if self._is_equal:
            # The number of ranks is not known before `setup`.
            trainer.strategy.run.loading.pin([1] * trainer.world_size)

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        run, several = trainer.strategy.run, trainer.world_size > 1
        if several and trainer.strategy.plan is None:
            raise ValueError(
                f"There is no split to time, because {run.loading.fixed_ranks_reason}. "
                "Give the Trainer a plain DataLoader."
            )
        self._min_steps = _STEPS_BALANCING if several and not self._is_equal else _STEPS_ALONE
        # Replacing the run's own handler keeps any rank from sitting out.
        run.loops["train"].on_step_timings = self._record_timings

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._spent >= self._seconds and len(self._timed(trainer)) >= self._min_steps:
            self.on_train_end(trainer)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        """Raise `TrialFinished` with the result. All ranks call it, and wait for each other's notes."""
        run, timed = trainer.strategy.run, self._timed(trainer)
        if len(timed) < _STEPS_ALONE:
            raise ValueError(
                f"The fit has {len(self._timings)} steps, which is too few to time. Let it train for longer."
            )
        samples = [sum(timing.samples for timing in own) for own in zip(*timed, strict=True)]
        notes = run.world.channel.exchange("ending a trial", self._notes if trainer.local_rank == 0 else [])
        places = zip(run.display.labels, run.world.places, samples, strict=True)
        ranks = [
            {"host": label.host, "node": place.node, "device": label.device, "share": count / sum(samples)}
            for label, place, count in places
        ]
        raise TrialFinished(
            {
                "samples_per_second": sum(samples) / sum(map(duration, timed)),
                "global_batch_size": max(
                    sum(timing.samples for timing in step_timings) // step_timings[0].steps
                    for step_timings in self._timings
                ),
                "is_fixed_by_loader": run.loading.global_batch.size is None
                or run.loops["train"].steps.sources[0].is_unbatched,
                "ranks": ranks,
                "devices_here": [each["device"] for each in ranks if each["node"] == trainer.node_rank],
                "notes": [note for each in notes for note in each],
            }
        )

    def _record_timings(self, planned: PlanInUse, step_timings: Sequence[StepTiming]) -> None:
        self._timings.append(step_timings)
        self._spent += duration(step_timings) if len(self._timings) > 1 else 0.0
        # With many loader workers, each of the first few plans takes dozens of steps to start.
        self._warm_ups += not (planned.balancer and planned.balancer.is_changing)
        if self._first_timed is None and self._warm_ups >= self._min_steps:
            self._first_timed = len(self._timings)

    def _timed(self, trainer: Any) -> list[Sequence[StepTiming]]:
        """Return the timings to count. They cover whole windows, so the number of optimizer steps is not skewed."""
        if self._first_timed is None:
            return []
        step_timings = self._timings[max(self._first_timed, len(self._timings) // 2) :]
        return step_timings[
            len(step_timings)
            % max(1, trainer.accumulate_grad_batches // max((each[0].steps for each in step_timings), default=1)) :
        ]


def trainer_arguments(given: dict[str, Any], trainer: Any, trial: dict[str, Any]) -> dict[str, Any]:
    timer = TrialTimer, (trial["seconds"], trial["is_equal"], trial["notes"], trial["folder"])
    arguments = quiet.trainer_arguments(given, trainer, trial, *timer)
    arguments["strategy"].settings = replace(arguments["strategy"].settings, shares=None)
    return arguments
