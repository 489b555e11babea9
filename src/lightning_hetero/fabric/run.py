"""`FabricRun` makes and connects the parts that follow a hand-written loop on one rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.fabric import Fabric
from torch import Tensor, nn

from lightning_hetero.comm.world import World
from lightning_hetero.devices import device_for
from lightning_hetero.devices.power import staying_awake
from lightning_hetero.elastic.commit import CommitProtocol
from lightning_hetero.elastic.membership import Membership
from lightning_hetero.engine.randomness import RngManager
from lightning_hetero.fabric.reporting import Reporter
from lightning_hetero.fabric.steps import StepTracker
from lightning_hetero.fabric.training import FabricTraining
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.accelerator import HeteroAcceleratorMixin
from lightning_hetero.lightning.execution import keep_garbage_in_forks
from lightning_hetero.lightning.precision import RankPrecision
from lightning_hetero.lightning.ranks import Strategy
from lightning_hetero.monitor.clock import Clock
from lightning_hetero.monitor.record import Line
from lightning_hetero.parallel.collectives import StepCollectives


class FabricRun(ABC):
    """Implements `FabricListener`. A subclass connects the ranks, and decides what happens when one fails."""

    def __init__(self, strategy: Strategy) -> None:
        self.has_ended, self._strategy, self._stack = False, strategy, ExitStack()

    @contextmanager
    def in_strategy(self) -> Iterator[None]:
        """Run a part of the strategy that may wait for other ranks. It is not recorded as a part of the user's step."""
        with self.steps.recording(False):
            yield

    def collective(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Call one of the user's collectives. It is one entry on the tape, where it cannot be replayed."""

        def run(*args: Any) -> Tensor:
            self.world.guard.check()
            with self.in_strategy():
                return function(*args)

        result: Tensor = self.steps.call("collective", run, *args)
        return result

    @abstractmethod
    def split_loader(self, loader: Any, use_distributed_sampler: bool) -> Any: ...

    @abstractmethod
    def wait_for_all(self) -> None: ...

    def forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.steps.call("forward", forward, *args, **kwargs)

    def on_fabric(self, fabric: Fabric) -> None:
        self.reporter.loggers = fabric.loggers

    def on_log(self, metrics: Mapping[str, Any]) -> None:
        self.reporter.on_log(metrics)

    def _make_world(self, membership: Membership, add_to_record: Callable[[Line], None] | None = None) -> None:
        """Make the parts that outlast a change of ranks. No group is opened."""
        settings = self._strategy.settings
        self._device = device = device_for(self._strategy.root_device)
        device.prepare()
        self._clock, self._modules = Clock(device), nn.ModuleList()
        self.world = World(device, settings.timeout, self._clock.waiting, membership.aborter)
        self.world.on_sending = self._clock.sending
        self.reporter = Reporter(self.world, self._modules, settings.compression, add_to_record)

    def _make_training(self, commits: CommitProtocol, make_steps: Callable[..., StepTracker], stack: ExitStack) -> None:
        """Make the parts that belong to one group of ranks. All of those call this, and it blocks.

        Args:
            make_steps: Takes the arguments of a `StepTracker`.
            stack: Gets the patches and hooks of these parts.
        """
        world, settings, plugin = self.world, self._strategy.settings, self._strategy.precision
        self.precision = precision = RankPrecision(plugin, self._device, world.channel)
        randomness = RngManager(world, self._device)
        self.steps = make_steps(world, self._clock, randomness, self.reporter, settings, precision.downcast_float64)
        self.collectives = StepCollectives(world, lambda: self.steps.is_borrowed)
        self.training = FabricTraining(
            self.collectives, commits, settings, self._modules, self.steps, self.reporter, precision, stack
        )
        self.training.plugin, self.training.randomness = plugin, randomness

    def _apply_patches(self) -> None:
        strategy, enter = self._strategy, self._stack.enter_context
        keep_garbage_in_forks()
        enter(staying_awake())
        enter(patches.intercept_fabric(strategy, self))
        enter(patches.intercept_collectives(self.world.guard))
        if isinstance(strategy.accelerator, HeteroAcceleratorMixin) and self._device.kind == "cpu":
            enter(patches.hide_cuda())
        if limit := strategy.settings.memory_limits(self.world.size)[self.world.rank]:
            enter(self._device.memory_limit(limit))
