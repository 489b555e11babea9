"""Splits the loaders that a script passes to ``setup_dataloaders``.

Nothing says which loader is for training, and a step cannot be run again. So every loader starts with the equal batches
of "ddp", which are right for any step, and is sliced once its first steps show that unequal batches give the same
update.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

import torch
from torch import nn

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.plan import apportion
from lightning_hetero.comm.world import World
from lightning_hetero.data.adapter import GlobalBatch, LoaderAdapter
from lightning_hetero.data.loaders import LoaderSpec, spec_of, why_unsliced
from lightning_hetero.data.splitter import BatchSplitter, SplitMethod
from lightning_hetero.data.steps import StepSequence
from lightning_hetero.devices import rng
from lightning_hetero.engine.findings import Findings, Obstacle
from lightning_hetero.engine.planning import PlanConditions, RankSpeeds, SplitterFactory, slowness_of
from lightning_hetero.engine.settings import Settings
from lightning_hetero.fabric.losses import LoaderLoss
from lightning_hetero.fabric.steps import StepTracker
from lightning_hetero.parallel.batchnorm import has_batchnorm

_NO_MICRO_BATCHES = Findings(single_call=Obstacle("the loop is hand-written"))
_UNBATCHED = Obstacle("the loader yields ready-made batches, as with batch_size=None")
_ONE_SAMPLE = Obstacle("a batch of one sample cannot be divided", "raise batch_size, and accumulate fewer batches")


class SplitLoader:
    """Yields this rank's part of each global batch, and otherwise looks like the user's loader."""

    def __init__(self, prepared: Any, walk: Callable[[], Iterator[Any]]) -> None:
        # Fabric copies these attributes, and sets the epoch of the samplers.
        samplers = {name: getattr(prepared, name) for name in ("sampler", "batch_sampler")}
        vars(self).update(vars(spec_of(prepared).original), **samplers, _prepared=prepared, _walk=walk)

    def __len__(self) -> int:
        return len(vars(self)["_prepared"])

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = vars(self)["_walk"]()
        return batches

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A state that is passed to ``fabric.save`` may hold its loader."""
        return spec_of(vars(self)["_prepared"]).original.__reduce_ex__(1)


class LoaderSplitter:
    """Makes a run's `SplitLoader` objects.

    Args:
        in_strategy: Returns the context for code that waits for the other ranks.
    """

    def __init__(
        self,
        world: World,
        settings: Settings,
        modules: nn.Module,
        tracker: StepTracker,
        say: Callable[[str], None],
        in_strategy: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._world, self._settings, self._modules, self._tracker = world, settings, modules, tracker
        self._say, self._in_strategy = say, in_strategy

    def split(self, loader: Any, use_distributed_sampler: bool) -> SplitLoader | None:
        """Return ``None`` for a loader that each rank reads as under "ddp". For any other, block for all ranks."""
        world, settings = self._world, self._settings
        if why_unsliced(loader, use_distributed_sampler) or hasattr(loader, "state_dict"):
            return None
        global_batch = GlobalBatch(settings.global_batch_size, world.size)
        adapter = LoaderAdapter(world.channel, global_batch, world.size, settings.stream, True, self._say)
        prepared = adapter.prepare(loader, "train", world.channel.broadcast("checking a loader", rng.lightning_seed()))
        obstacle = self._obstacle(spec_of(prepared))
        # A pass without gradients evaluates, and so keeps equal batches even if the loader is also trained on.
        walks = {
            mode: self._walker(prepared, LoaderLoss(world, self._modules, settings, self._say, obstacle))
            for mode in (True, False)
        }
        return SplitLoader(prepared, lambda: walks[torch.is_grad_enabled()]())

    def _walker(self, prepared: Any, loss: LoaderLoss) -> Callable[[], Iterator[Any]]:
        """Return a function that starts a pass over the loader."""
        world, numbers, idle = self._world, count(), dict[int, StepSequence]()

        def make_splitter(specs: Sequence[LoaderSpec], before: BatchSplitter | None) -> BatchSplitter:
            if not loss.may_slice:
                return self._equal_splitter(specs[0], pads=not loss.pools_terms)
            return before if before and before.method is SplitMethod.SLICED else self._slicing_splitter(specs)

        def walk() -> Iterator[Any]:
            if threading.current_thread() is not self._tracker.thread:
                raise RuntimeError(
                    "A loader from `setup_dataloaders` must be iterated by the thread that trains. To prefetch, give "
                    "it num_workers."
                )
            # Each of several iterators needs steps of its own. A finished one's workers and timings are reused only
            # once every rank has released it, since garbage collection runs at another moment on each.
            with self._in_strategy():
                common = set(idle).intersection(*world.channel.exchange("starting a loop over a loader", set(idle)))
                number = max(common) if common else next(numbers)
                steps = (
                    idle.pop(number)
                    if common
                    else StepSequence([prepared], "max_size_cycle", world.channel, make_splitter, False)
                )
            try:
                yield from self._tracker.iter_batches(steps, loss, self._in_strategy)
            finally:
                idle[number] = steps

        return walk

    def _obstacle(self, spec: LoaderSpec) -> Obstacle | None:
        size, settings = self._world.size, self._settings
        if (cap := min(filter(None, settings.caps(size)), default=None)) and cap < (equal := -(-spec.total // size)):
            raise ValueError(
                f"max_batch_size is {cap}, but a hand-written loop starts with {equal} samples on each rank, and has "
                "no micro-batches. Lower the loader's batch_size, and accumulate more batches."
            )
        return _UNBATCHED if spec.is_unbatched else _ONE_SAMPLE if spec.total < 2 * size else None

    def _equal_splitter(self, spec: LoaderSpec, pads: bool) -> BatchSplitter:
        size = self._world.size
        balancer = Balancer(size, [1] * size, pinned=True, unit=max(spec.total // size, 1))
        # Padding must not repeat samples in every batch, as it would if the ranks did not divide the global batch.
        pads &= spec.total % size == 0 and spec.steps is None
        return BatchSplitter(SplitMethod.EQUAL, balancer, [spec.total], size, min(2, balancer.unit), pads=pads)

    def _slicing_splitter(self, specs: Sequence[LoaderSpec]) -> BatchSplitter:
        speeds = RankSpeeds(slowness_of(self._world.places), self._world.size, extra_cpus=0)
        conditions = PlanConditions(
            _NO_MICRO_BATCHES, has_local_batchnorm=has_batchnorm(self._modules), may_share_statistics=False
        )
        factory = SplitterFactory(
            self._settings, speeds, "train", self._say, lambda: conditions, start=None, costs=None
        )
        splitter, size = factory.make_splitter(specs, None), self._world.size
        balancer = splitter.balancer
        if (spare := balancer.total - size * balancer.minimum) <= 0:
            self._say(
                f"the batches stay equal, because a rank needs at least {balancer.minimum} samples. To "
                "balance the ranks, raise batch_size."
            )
        if shares := self._settings.shares:
            # A share below the minimum would become none, and the loop would count that rank's borrowed batch.
            above = [max(each * balancer.total / sum(shares) - balancer.minimum, 0) for each in shares]
            sizes = [balancer.minimum + each for each in apportion(spare, above)] if spare > 0 else [1] * size
            splitter.balancer = Balancer(balancer.total, sizes, pinned=True, minimum=balancer.minimum)
        return splitter
