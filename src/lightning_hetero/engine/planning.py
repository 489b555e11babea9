"""Choose how a loop's batches are split between the ranks, and build the balancer that the loop starts with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.plan import apportion
from lightning_hetero.comm.backends import RankLocation
from lightning_hetero.data.loaders import LoaderKind, LoaderSpec
from lightning_hetero.data.splitter import BatchSplitter, SplitMethod
from lightning_hetero.engine.findings import Findings, Obstacle
from lightning_hetero.engine.settings import Settings

_BATCHNORM_SAMPLES = 16
_MIN_SHARE_DIVISOR = 32  # A local step on less than 1/32 of the global batch is mostly noise.
_EVALUATION_WINDOW = 8  # An average rank runs this many loader batches between two exchanges.
_PRE_COLLATED = Obstacle("the loader yields ready-made batches, as with batch_size=None")
_SINGLE_SAMPLES = Obstacle("batch_size is 1, and such code may be unable to collate two samples")


class PlanConditions(NamedTuple):
    """The current facts about the model and its Trainer that affect the plan. They are the same on every rank."""

    findings: Findings
    accumulation: int = 1
    has_local_batchnorm: bool = False
    """Whether BatchNorm takes its statistics from each rank's batch."""
    is_compiled: bool = False
    takes_local_steps: bool = False
    """Whether the ranks take local steps."""
    hooks_read_batch: bool = False
    may_share_statistics: bool = True
    """Whether BatchNorm can take its statistics from all ranks, in a step where some slice is too small for it."""


class RankSpeeds(NamedTuple):
    """The facts about the ranks that affect the plan."""

    slowness: Sequence[float]
    """This estimates, for each current rank, how many times slower its kind of device is than the fastest."""
    default_loader_batches: int
    """The default global batch is this many loader batches."""
    extra_cpus: int
    """This counts the CPU ranks that were added automatically beside GPUs and are still in the run."""


def slowness_of(places: Sequence[RankLocation]) -> list[float]:
    """Return how many times slower each rank's kind of device is than the fastest kind among them."""
    paces = [place.kind.relative_speed for place in places]
    return [max(paces) / pace for pace in paces]


class SplitterFactory:
    """Builds a `BatchSplitter` from the settings and the findings. All ranks get the same one, without communication.

    Args:
        start: Relative shares to start from, if some are known.
        costs: The balancer's state from an earlier run.
        say: Shows a message to the user, once.
    """

    def __init__(
        self,
        settings: Settings,
        ranks: RankSpeeds,
        stage: str,
        say: Callable[[str], None],
        conditions: Callable[[], PlanConditions],
        *,
        start: Sequence[float] | None,
        costs: dict[str, Any] | None,
    ) -> None:
        self._settings, self._ranks, self._stage, self._say = settings, ranks, stage, say
        self._size, self._is_mixed = len(ranks.slowness), max(ranks.slowness) > 1
        self._conditions, self._start, self._costs = conditions, start, costs

    def make_splitter(self, sources: Sequence[LoaderSpec], before: BatchSplitter | None) -> BatchSplitter:
        """Return a splitter for these loaders, or ``before`` itself if nothing has changed."""
        conditions, first = self._conditions(), sources[0]
        whole = BatchSplitter(
            SplitMethod.WHOLE_BATCHES,
            Balancer(1, [1]),
            [source.total for source in sources],
            -(-first.total // (first.batch_size or first.total)),
            minimum=1 if 1 in (first.batch_size, *self._settings.caps(self._size)) else 2,
        )
        obstacle = conditions.findings.against_micro_batches
        whole.allows_micro_batches = not (obstacle and (self._is_mixed or any(self._settings.caps(self._size))))
        whole.takes_local_steps = conditions.takes_local_steps
        whole.borrows_whole = self._stage != "train" or conditions.findings.indivisible is not None
        choose = self._for_training if self._stage == "train" else self._for_evaluation
        if (splitter := choose(whole, sources, conditions)) == before:
            assert before is not None
            return before
        shares = before.balancer.sizes if before and before.method is not SplitMethod.EQUAL else self._start
        # Where a slow rank counts towards the global batch, a GPU may have no room for that rank's part as well.
        may_overflow = (
            splitter.method is SplitMethod.SLICED and not splitter.allows_micro_batches and not self._ranks.extra_cpus
        )
        is_fixed = first.kind is LoaderKind.SHARDED or (
            may_overflow and before is not None and before.balancer.step == 0
        )
        splitter.balancer = self._balancer(splitter, None if is_fixed else shares)
        self._apply_caps(splitter, conditions.findings)
        if not (may_overflow or first.kind is LoaderKind.SHARDED or self._start):
            splitter.balancer.minimize_untimed_shares(with_trial=splitter.method is SplitMethod.SLICED)
        splitter.balancer.start_within_caps()
        if first.kind is LoaderKind.SHARDED and not all(splitter.balancer.sizes):
            raise ValueError(
                f"With stream='sharded' every rank must read its shard, but the split is "
                f"{list(splitter.balancer.sizes)}. Raise the global batch, or give every rank a share."
            )
        return splitter

    def _for_training(
        self, whole: BatchSplitter, sources: Sequence[LoaderSpec], conditions: PlanConditions
    ) -> BatchSplitter:
        """Adapt the default splitter ``whole``, which assigns whole loader batches, to the training step."""
        (findings, accumulation, has_local_batchnorm, *_), first, settings = conditions, sources[0], self._settings
        is_chosen = settings.shares is not None or settings.global_batch_size is not None
        has_single = any(source.batch_size == 1 for source in sources) and not is_chosen
        by_loader = (
            _PRE_COLLATED if any(each.is_unbatched for each in sources) else _SINGLE_SAMPLES if has_single else None
        )
        against_slices = findings.stateful or findings.indivisible or by_loader
        can_assign = not (
            findings.stateful
            or findings.single_call
            or findings.hooks_need_each_step
            or first.kind is LoaderKind.SHARDED
        )
        if has_local_batchnorm:
            whole.floor = min(first.batch_size or first.total // self._ranks.default_loader_batches, _BATCHNORM_SAMPLES)
        whole.idles = not (findings.has_counters or findings.single_call or findings.hooks_need_each_step)
        # The ranks compare what hooks have counted after each step in which one of them is idle.
        whole.idles &= not (conditions.takes_local_steps and conditions.hooks_read_batch)
        # A batch sampler's batch is the global batch, so slicing it gives the same update with finer balancing.
        if can_assign and accumulation > 1 and (against_slices or first.kind is not LoaderKind.BATCH_SAMPLER):
            return replace(whole, window=accumulation)
        if not against_slices:
            return self._sliced(whole, sources, conditions)
        if accumulation > 1 and against_slices is by_loader:
            against_slices = findings.single_call or findings.hooks_need_each_step or against_slices
        remedies = [against_slices.remedy, "pass Trainer(accumulate_grad_batches=...)" * can_assign]
        remedy = ", or ".join(filter(None, remedies))
        self._say_if_distributed(
            f'each rank runs whole loader batches, as under "ddp", because {against_slices.cause}'
            + (f". To balance the ranks, {remedy}" if remedy else "")
        )
        whole.needs_extra_cpus = whole.loader_batches > self._ranks.default_loader_batches
        if can_assign:
            return whole
        # A collective takes a batch from every rank.
        extra = self._ranks.extra_cpus if whole.needs_extra_cpus or findings.has_collective else 0
        batches = self._ranks.default_loader_batches + extra if findings.single_call else whole.loader_batches
        batches = self._size if first.kind is LoaderKind.SHARDED else batches
        return replace(
            whole, method=SplitMethod.EQUAL, loader_batches=batches, idles=False, pads=findings.has_collective
        )

    def _sliced(self, whole: BatchSplitter, sources: Sequence[LoaderSpec], conditions: PlanConditions) -> BatchSplitter:
        # A slice gets two samples where there are enough, since one breaks `squeeze()`, BatchNorm and some metrics.
        caps, shares = self._settings.caps(self._size), self._settings.shares or [1] * self._size
        asked_for_one = any(source.total < 2 or 1 in apportion(source.total, shares) for source in sources)
        minimum = 1 if self._size == 1 or 1 in caps or (asked_for_one and not conditions.has_local_batchnorm) else 2
        # Sharing statistics takes a single call on each rank, and would have a compiled model compiled again.
        if any(caps) or conditions.is_compiled or conditions.takes_local_steps or not conditions.may_share_statistics:
            minimum = max(minimum, whole.floor)
        if conditions.takes_local_steps and self._settings.shares is None:
            minimum = max(minimum, min(whole.totals) // _MIN_SHARE_DIVISOR)
        if len(sources) > 1 and (units := math.gcd(*whole.totals)) < 4 * self._size:
            self._say_if_distributed(
                f"global batches of {' and '.join(map(str, whole.totals))} divide into only {units} equal parts, so "
                "the split is coarse. Batch sizes with a larger common factor allow a finer one"
            )
        idles = whole.idles and (whole.floor > 2 or self._is_mixed) and sources[0].kind is not LoaderKind.SHARDED
        return replace(whole, method=SplitMethod.SLICED, minimum=minimum, idles=idles)

    def _for_evaluation(
        self, whole: BatchSplitter, sources: Sequence[LoaderSpec], conditions: PlanConditions
    ) -> BatchSplitter:
        findings, whole.in_order = conditions.findings, self._stage == "predict" and len(sources) == 1
        if obstacle := findings.single_call or findings.hooks_need_each_step:
            self._say_if_distributed(f"{self._stage} is not balanced, because {obstacle.cause}")
        if obstacle or sources[0].kind is LoaderKind.SHARDED:
            pads = findings.has_collective and findings.indivisible is not None and self._stage != "predict"
            needs_one_each = findings.single_call or sources[0].kind is LoaderKind.SHARDED
            batches = self._size if needs_one_each else whole.loader_batches
            return replace(whole, method=SplitMethod.EQUAL, loader_batches=batches, pads=pads)
        window = -(-_EVALUATION_WINDOW * self._size // whole.loader_batches)
        # The first step is split equally, to show if ranks can run independently and give each a result for the epoch.
        return replace(whole, window=window, equal_steps=1, idles=True)

    def _balancer(self, splitter: BatchSplitter, start: Sequence[float] | None) -> Balancer:
        """Build the balancer. A rank needs the same fraction of each loader's batch, so slices use a common unit."""
        totals, pinned, equal = splitter.totals, self._settings.shares, [1] * self._size
        make = partial(Balancer, slowness=self._ranks.slowness)
        if splitter.method is SplitMethod.EQUAL:
            fastest = sorted(range(self._size), key=lambda rank: self._ranks.slowness[rank] > 1)[
                : splitter.loader_batches
            ]
            owners = [int(rank in fastest) for rank in range(self._size)]
            return make(splitter.loader_batches, owners, pinned=True, unit=sum(totals) // splitter.loader_batches or 1)
        if splitter.method is SplitMethod.WHOLE_BATCHES:
            total, unit, minimum = splitter.window * splitter.loader_batches, sum(totals) // splitter.loader_batches, 1
        else:
            total = math.gcd(*totals)
            unit, minimum = sum(totals) // total, math.ceil(splitter.minimum * total / min(totals))
        floor = math.ceil(splitter.floor * total / min(totals)) if splitter.method is SplitMethod.SLICED else 1
        shares = pinned or start or equal
        balancer = make(
            total, shares, pinned=bool(pinned), minimum=minimum, unit=unit, idles=splitter.idles, floor=floor
        )
        if self._costs:
            balancer.load_state_dict(self._costs)
        return balancer

    def _apply_caps(self, splitter: BatchSplitter, findings: Findings) -> None:
        if self._stage != "train" or splitter.method is SplitMethod.EQUAL:
            return
        caps, total = self._settings.caps(self._size), sum(splitter.totals)
        obstacle = findings.against_micro_batches
        # Timings will show whether micro-batches are worth their cost, so slices start within the caps if they may.
        may_split = not obstacle and (self._settings.shares is not None or splitter.method is SplitMethod.WHOLE_BATCHES)
        splitter.set_caps(caps, [may_split] * self._size)
        room = sum(total if cap is None else cap for cap in caps)
        if obstacle and room < total and splitter.method is SplitMethod.SLICED:
            raise ValueError(
                f"max_batch_size totals {room}, which is less than the global batch of {total}, and steps cannot "
                f"run as micro-batches because {obstacle.cause}. Raise max_batch_size, or lower the global batch."
            )

    def _say_if_distributed(self, message: str) -> None:
        if self._size > 1:
            self._say(f"{message}.")
