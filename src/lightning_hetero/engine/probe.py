"""Find out how a step can be split, by making dry runs on a few samples and on parts of them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch.nn.modules.batchnorm import _NormBase

from lightning_hetero.base.reachable import ReachableState
from lightning_hetero.base.state import Scope
from lightning_hetero.comm.errors import OutOfStep, lost_contact
from lightning_hetero.comm.guard import AllowedCollectives, BlockedCollective
from lightning_hetero.data.samples import LoadedBatch
from lightning_hetero.data.step import Step
from lightning_hetero.devices import device_for, rng
from lightning_hetero.engine import verdict
from lightning_hetero.engine.call import LOSS, Rules, StepCall
from lightning_hetero.engine.caller import StepCaller
from lightning_hetero.engine.effects import SideEffect, SideEffects, Snapshot
from lightning_hetero.engine.findings import Findings, Obstacle, for_collective, summarize_error
from lightning_hetero.engine.sandbox import Sandbox
from lightning_hetero.engine.verdict import DryRun, Observation
from lightning_hetero.parallel.batchnorm import batchnorm_in_eval_mode
from lightning_hetero.parallel.replicas import checksums

_MAX_SAMPLES, _MIN_SAMPLES = 8, 5  # Five samples make two unequal parts, neither of a single sample.
_GATHER_SAMPLES = 3  # Each rank runs this many samples if the step gathers.


class ProbeResult(NamedTuple):
    findings: Findings
    rules: Rules
    effects: SideEffects | None = None
    is_sure: bool = True
    """This is False if something was zero or constant on these samples, so that others may give another result."""
    may_be_clamped: bool = False


class Probe:
    """Makes dry runs on the samples of one step. Only `run_collective` communicates with other ranks."""

    def __init__(self, caller: StepCaller, step: Step) -> None:
        self._caller, self._device = caller, device_for(caller.world.device)
        self._reachable = ReachableState([caller.framework.module])
        self._fetched = step.fetched_batches
        # A short batch is filled up with other samples. A unit holds the same fraction of every loader's batch.
        splitter = step.cursor.splitter
        sizes = splitter.totals if splitter else [batch.size if batch else 0 for batch in step.fetched_batches]
        self._units = math.gcd(*sizes) or 1
        self._unit = [
            size // self._units if batch else 0 for size, batch in zip(sizes, step.fetched_batches, strict=True)
        ]
        self._smallest = min(filter(None, self._unit), default=1)
        self._seed = step.cursor.seed
        self._uniform, self._has_drawn_uniform = 0.5, False
        self._collators: list[Callable[[range], LoadedBatch] | None] = []

    def run_local(self, batch_size: int, cap: int | None, divide: bool) -> ProbeResult:
        """Probe the step on this rank alone, without waiting for any other.

        Args:
            divide: Whether batches may have to be split. If not, only the step's side effects are looked for.
        """
        most = min(max(batch_size, _MIN_SAMPLES) if divide else batch_size, _MAX_SAMPLES)
        within_cap = self._units if cap is None else max(1 + divide, cap // sum(self._unit))
        units = max(1, min(-(-most // self._smallest), self._units, within_cap))
        with self._dry_run_mode():
            result = self._attempt(units, divide)
            if result.effects is None and result.findings.indivisible and not result.findings.has_collective:
                # The step has failed on these few samples, and its side effects are still to be found.
                whole = self._attempt(max(1, batch_size // self._smallest), divide=False, is_whole=True)
                findings = whole.findings.merged(result.findings)
                if whole.effects is None and not findings.has_collective:
                    findings = findings._replace(stateful=_UNKNOWN)
                return whole._replace(findings=findings)
            # A step that applies mixup or a mask at random may not have taken that branch yet.
            for uniform in (0.01, 0.99) if self._has_drawn_uniform and divide else ():
                self._uniform = uniform
                result = _merged(result, self._attempt(units, divide))
        return result

    def run_collective(self) -> ProbeResult:
        """Compare an equal and an unequal split of a step that gathers. All ranks call this, and wait for all."""
        world = self._caller.world
        each = max(2, -(-_GATHER_SAMPLES // self._smallest))
        # Larger slices come first, so that an index such as `rank * len(batch)` is wrong but never out of range.
        splits = [[each] * world.size, [each + 1, *[each] * (world.size - 2), each - 1]]
        spans = [range(sum(sizes[: world.rank]), sum(sizes[: world.rank + 1])) for sizes in splits]
        own: list[Observation] | Findings
        with self._dry_run_mode():
            try:
                self._fetch(range(each * world.size))
                dry_runs = [self._dry_run(span, AllowedCollectives.STRATEGY) for span in spans]
                later = self._dry_run_after(spans[0], dry_runs, AllowedCollectives.STRATEGY)
                own = [each.observed for each in dry_runs]
            except BlockedCollective:
                own = for_collective(is_direct=True)
            except OutOfStep:
                own = Findings()
            except Exception as error:
                if lost_contact(error):
                    raise
                own = Findings(indivisible=_failure_obstacle(error))
            try:
                everyone = world.channel.exchange("making a dry run of a step", own)
            except OutOfStep:
                # This rank's step has failed, and that exchange has ended the gather that the others were in.
                everyone = world.channel.exchange("making a dry run of a step", own)
        if failed := [each for each in everyone if isinstance(each, Findings)]:
            return ProbeResult(Findings().merged(*failed), {})
        judged = verdict.judge_scalars(list(zip(*everyone, strict=True)), None)
        return self._result(judged, dry_runs, verdict.find_accumulated(dry_runs, later, lambda: dry_runs[0]))

    def _attempt(self, units: int, divide: bool, is_whole: bool = False) -> ProbeResult:
        """Call `_examine`, with fewer samples if memory runs out, and turn any other error into a finding."""
        while True:
            try:
                return self._examine(units, divide and units > 1, is_whole)
            except BlockedCollective as blocked:
                return ProbeResult(for_collective(blocked.is_direct), {})
            except Exception as error:
                if not self._device.is_out_of_memory(error):
                    return ProbeResult(Findings(indivisible=_failure_obstacle(error)), {})
            self._device.release()
            if units <= 2:
                return ProbeResult(Findings(), {}, is_sure=False)
            units = max(2, units // 2)

    def _examine(self, units: int, divide: bool, is_whole: bool) -> ProbeResult:
        """Compare dry runs on two splits of the same samples if ``divide``, and otherwise on two different batches."""
        splits = [[range(units)], [range(units, 2 * units - (units > 2 and not is_whole))]]
        if divide:
            splits = [[range(*pair) for pair in pairwise(accumulate(sizes, initial=0))] for sizes in _splits(units)]
        self._fetch(range(max(split[-1].stop for split in splits)))
        by_split = [[self._dry_run(span, traced=divide) for span in split] for split in splits]
        again = cache(partial(self._dry_run, splits[0][0], traced=divide))
        judged = verdict.Verdict(None, {})
        if divide:
            observed = [[each.observed for each in split] for split in by_split]
            judged = verdict.judge_scalars(observed, lambda: again().observed)
        dry_runs = [each for split in by_split for each in split]
        if not verdict.classify_side_effects(dry_runs)[1]:
            return self._result(judged, dry_runs, None)
        later = self._dry_run_after(splits[0][0], dry_runs, AllowedCollectives.NONE)
        return self._result(judged, dry_runs, verdict.find_accumulated(dry_runs, later, again))

    def _dry_run_after(self, span: range, dry_runs: Sequence[DryRun], allowed: AllowedCollectives) -> DryRun:
        """Repeat the first dry run, on a module that has kept the side effects of that run's samples."""
        places = {(id(each.holder), each.key) for each in verdict.classify_side_effects(dry_runs)[1]}
        after = [change for place, change in dry_runs[0].changes.items() if place in places]
        return self._dry_run(span, allowed, traced=False, after=after)

    def _result(
        self, judged: verdict.Verdict, dry_runs: Sequence[DryRun], accumulated: verdict.AccumulatedAttribute | None
    ) -> ProbeResult:
        """Combine the verdict on the scalars with the side effects that the dry runs had."""
        module, first = self._caller.framework.module, dry_runs[0]
        counters, dependent = verdict.classify_side_effects(dry_runs)
        statistics = {
            id(each) for layer in module.modules() if isinstance(layer, _NormBase) for each in layer.buffers()
        }
        weights = {id(each) for each in (*module.parameters(), *module.buffers())}
        written = {id(tensor): tensor for each in dry_runs for tensor, _ in each.written.values()}
        changed = {key for each in dry_runs for key, (_, checksum) in each.written.items() if checksum} - statistics
        steady = {key for key in changed if len({each.written.get(key, (0, 0))[1] for each in dry_runs}) == 1}
        counting = [written[key] for key in steady if written[key].numel() == 1 and not written[key].requires_grad]
        names = [self._reachable.names.get(key, "a tensor") for key in changed - steady]
        names += [accumulated.name] if accumulated else []
        framework = self._caller.framework
        is_read = framework.hooks_read_batch or (first.has_outputs and framework.hooks_read_outputs)
        kept = [
            each.name for each in dependent if each.holder is vars(module) and each.is_array and framework.has_end_hooks
        ]
        writes = changed - set(map(id, counting)) and (changed & weights or steady)
        findings = Findings(
            indivisible=judged.obstacle,
            single_call=_WRITES if writes else _kept_obstacle(kept[0]) if kept else None,
            stateful=_state_obstacle(min(names)) if names else None,
            loss_reads_state=_state_obstacle(accumulated.name) if accumulated and accumulated.is_read else None,
            has_counters=bool(counters or counting),
            has_loss_weight=LOSS in first.observed.values and first.observed.values[LOSS].weight is not None,
            hooks_need_each_step=_READ_BY_HOOK if is_read else None,
            needs_totals=judged.needs_totals,
        )
        effects = SideEffects(vars(module), counters, dependent, counting)
        is_sure = judged.is_sure and not written.keys() - changed - statistics
        return ProbeResult(findings, judged.rules, effects, is_sure, judged.may_be_clamped)

    def _fetch(self, units: range) -> None:
        """Fetch the samples of these ``units`` once, for all the dry runs that follow."""
        rng.seed_host(self._seed)
        self._collators = [
            batch.samples.held(_rows(units, unit)).load if batch and batch.samples else None
            for batch, unit in zip(self._fetched, self._unit, strict=True)
        ]

    def _dry_run(
        self,
        span: range,
        allowed: AllowedCollectives = AllowedCollectives.NONE,
        traced: bool = True,
        after: Sequence[SideEffect] = (),
    ) -> DryRun:
        """Apply the side effects ``after``, call the step on the units in ``span``, and roll everything back."""
        caller, reachable = self._caller, self._reachable
        with ExitStack() as stack:
            stack.callback(caller.framework.savepoint(Scope.DRY_RUN))
            stack.enter_context(caller.framework.dry_run())
            stack.callback(Snapshot(reachable).rollback)
            for change in after:
                change.apply()
            snapshot, sandbox = Snapshot(reachable), Sandbox([*reachable.small, *reachable.large], self._uniform)
            stack.callback(sandbox.rollback)
            rng.seed_host(self._seed)
            with caller.framework.uniform_draws(sandbox.constant_draw), sandbox:
                loaded = [
                    load(_rows(span, unit)) if load else None
                    for load, unit in zip(self._collators, self._unit, strict=True)
                ]
                kept = next(each.kept for each in loaded if each)
                call = StepCall(kept, span.start * next(filter(None, self._unit)))
                if kept:
                    with caller.world.guard.allowing(allowed):
                        batch = caller.function.prepare([each and each.batch for each in loaded])
                    caller.run(call, batch, allowed, traced)
            self._has_drawn_uniform |= sandbox.has_drawn_uniform
            written = {
                id(tensor): (tensor, tuple(checksums([tensor])) if has_changed else None)
                for tensor, has_changed in sandbox.written()
            }
            return verdict.dry_run_of(call, sandbox.precision, snapshot.changes(), written)

    @contextmanager
    def _dry_run_mode(self) -> Iterator[None]:
        """Run eagerly and restore the generators. BatchNorm uses running statistics, since a slice's are noise."""
        framework, state = self._caller.framework, rng.capture(self._device)
        restore_generators = self._reachable.generators_savepoint()
        eager = torch.compiler.set_stance("force_eager") if framework.is_compiled else nullcontext()
        try:
            with eager, batchnorm_in_eval_mode(framework.module):
                yield
        finally:
            rng.restore(state, self._device)
            restore_generators()


_READ_BY_HOOK = Obstacle(
    "a batch hook reads its batch, or more of the step's outputs than the loss", "do that in training_step"
)
_UNKNOWN = Obstacle("the step fails in a dry run, so its side effects are not known")
_WRITES = Obstacle("the step changes parameters or buffers", "change them in on_train_batch_end")


def _merged(result: ProbeResult, other: ProbeResult) -> ProbeResult:
    """Merge the results of two probes that had the same samples and different random numbers."""
    rules = {name: dict(own) for name, own in result.rules.items()}
    for name, theirs in other.rules.items():
        own = rules.setdefault(name, {})
        for key, rule in theirs.items():
            if key not in own or (rule.is_sure and not own[key].is_sure):
                own[key] = rule
    may_be_clamped = result.may_be_clamped or other.may_be_clamped
    return result._replace(findings=result.findings.merged(other.findings), rules=rules, may_be_clamped=may_be_clamped)


def _kept_obstacle(name: str) -> Obstacle:
    return Obstacle(f"the step leaves self.{name} where a batch hook may read it", "use it in the step itself")


def _state_obstacle(name: str) -> Obstacle:
    return Obstacle(
        f"the step builds up self.{name} from the samples that its rank gets",
        "keep that in a torchmetrics metric, or work it out from self.global_step",
    )


def _failure_obstacle(error: Exception) -> Obstacle:
    return Obstacle(
        f"the step fails on a smaller batch ({summarize_error(error)})",
        "have it take a batch of any size",
    )


def _splits(most: int) -> tuple[list[int], list[int]]:
    """Return two splits of the same samples into batches of at most ``most``, and of at least two if possible."""
    if most == 3:
        return [3, 3], [2, 2, 2]
    smaller = max((most - 1) // 2, 2 if most >= 4 else 1)
    return [most], [most - smaller, smaller]


def _rows(units: range, unit: int) -> range:
    return range(units.start * unit, units.stop * unit)
