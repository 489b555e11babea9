"""Tells the user, once, that the network or a rank's memory limits a run, and what would help."""

from collections.abc import Callable, Sequence

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.comm.backends import can_use_nccl
from lightning_hetero.comm.world import World
from lightning_hetero.control.network import link_speed
from lightning_hetero.engine.findings import Obstacle
from lightning_hetero.engine.settings import Settings
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.display import Display
from lightning_hetero.monitor.step_timing import StepTiming, duration, stall
from lightning_hetero.parallel.local.sync import LocalSteps
from lightning_hetero.parallel.methods import SYNC_METHODS

_MIN_STEPS, _MIN_SECONDS = 3, 1.0  # The minimum length of an interval.
_INTERVALS = 2  # This many intervals in a row must be network-bound, so that a brief stall is ignored.
_BOUND_FRACTION = 0.25  # A run is network-bound if all ranks wait for this fraction of a step.
_BEYOND_BF16 = 0.6  # From this fraction on, a run is still network-bound with half the bytes.
_SLOW_LINK = 1000  # Mbit/s. On a link that is no faster, NCCL would gain little.
_LATENCY_BOUND = 1 << 18  # Bytes. Sending fewer would save next to nothing.


class BottleneckAdvisor:
    """Finds a run's bottleneck. All ranks give it the same timings, so it needs no communication."""

    def __init__(self, trainer: Trainer, world: World, display: Display, settings: Settings) -> None:
        self._trainer, self._world, self._display, self._settings = trainer, world, display, settings
        self.steps_per_round: Callable[[], int] = lambda: 1
        self._batches = self._bound_intervals = 0
        self._seconds = self._waiting = 0.0
        self._held_back: set[int] = set()

    def report_caps(self, balancer: Balancer, obstacle: Obstacle | None) -> None:
        """Name each rank that the plan would give more, if it could hold more."""
        for rank in sorted(set(balancer.memory_bound_ranks()) - self._held_back):
            self._held_back.add(rank)
            if balancer.memory_limits[rank] is not None and not obstacle:
                why = "it has too little free memory. Set HeteroStrategy(max_batch_size=...) to run micro-batches"
            else:
                why = "its memory or max_batch_size allows no more"
                why += f", and steps cannot run as micro-batches because {obstacle.cause}" if obstacle else ""
                why += ". Raise max_batch_size if you set it, lower the batch size, or leave the slowest device out"
            samples = balancer.sizes[rank] * balancer.unit
            self._display.say(
                f"the split is held back: rank {rank} has time for more than its {samples} samples, but {why}."
            )

    def record(self, step_timings: Sequence[StepTiming]) -> None:
        if self._bound_intervals == _INTERVALS or len(step_timings) == 1 or self._world.is_one_node:
            return
        if self._settings.local_steps == "auto":
            return
        self._batches += step_timings[0].steps
        self._seconds += duration(step_timings)
        self._waiting += stall(step_timings)
        steps, remainder = divmod(self._batches, self._trainer.accumulate_grad_batches)
        if steps >= max(_MIN_STEPS, self.steps_per_round()) and not remainder and self._seconds >= _MIN_SECONDS:
            self._bound_intervals = self._bound_intervals + 1 if self._waiting >= _BOUND_FRACTION * self._seconds else 0
            if self._bound_intervals == _INTERVALS:
                self._display.say(self._message(self._seconds / steps, self._waiting / steps))
            self._batches, self._seconds, self._waiting = 0, 0.0, 0.0

    def _message(self, step: float, waiting: float) -> str:
        found = (
            f"training is bound by the link between nodes. Of a step's {1000 * step:,.0f} ms, all ranks wait "
            f"{1000 * waiting:,.0f} ms ({waiting / step:.0%})"
        )
        local = f'HeteroStrategy(local_steps="auto") could make steps up to {step / (step - waiting):.1f} times as fast'
        if self._settings.has_local_steps:
            return f"{found} for their weights. {local}, with longer rounds."
        is_manual = not self._trainer.lightning_module.automatic_optimization
        is_possible = not LocalSteps.obstacle(self._trainer.optimizers, is_manual)
        also = f" {local}, by exchanging weights less often, which changes the result." * is_possible
        size = self._payload(self._settings.compression)
        return f"{found} for {size / 1e6:,.2f} MB of gradients. {self._remedy(waiting / step)}.{also}"

    def _remedy(self, bound: float) -> str:
        now, world = self._payload(self._settings.compression), self._world
        if world.backend == "bridge" and can_use_nccl(world.places) and not 0 < link_speed() <= _SLOW_LINK:
            return (
                "NCCL would be much faster than the bridge here, but it neither authenticates nor encrypts. If you "
                "trust this network, set HETERO_ENCRYPT=0 on every machine, or pass process_group_backend='nccl'"
            )
        choices = ["bf16", "powersgd"] if bound < _BEYOND_BF16 else ["powersgd", "bf16"]
        for choice in choices:
            is_manual = not self._trainer.lightning_module.automatic_optimization
            is_possible = not SYNC_METHODS[choice].obstacle(self._trainer.optimizers, is_manual)
            if is_possible and now >= _LATENCY_BOUND and (then := self._payload(choice)) <= 0.6 * now:
                return (
                    f'HeteroStrategy(compression="{choice}") would send {then / 1e6:,.2f} MB, at some cost in accuracy'
                )
        return "A larger global batch would need fewer exchanges"

    def _payload(self, compression: str | None) -> int:
        return SYNC_METHODS[compression].bytes_per_step(self._trainer.lightning_module)
