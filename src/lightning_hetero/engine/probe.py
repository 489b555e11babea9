"""Finding out how a step can be divided, by rehearsing it on a few samples and on parts of them."""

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
from lightning_hetero.engine.findings import Findings, Obstacle, for_collective
from lightning_hetero.engine.sandbox import Sandbox
from lightning_hetero.engine.verdict import DryRun, Observation
from lightning_hetero.parallel.batchnorm import on_running_statistics
from lightning_hetero.parallel.replicas import checksums

_MOST, _ENOUGH = 8, 5  # Samples. Five make two unequal parts, neither of a single sample.
_GATHERED = 3  # Samples a rank, where the step gathers.


class ProbeResult(NamedTuple):
    findings: Findings
    rules: Rules
    effects: SideEffects | None = None
    is_sure: bool = True
    """False if something was zero or constant on these samples, and so may turn out otherwise."""
    may_be_clamped: bool = False


class Probe:
    """Rehearses on one step's samples. No other rank takes part, except in `together`."""

    def __init__(self, caller: StepCaller, step: Step) -> None:
        self._caller, self._device = caller, device_for(caller.world.device)
        self._holdings = ReachableState([caller.host.module])
        self._pieces = step.pieces
        # A short batch is filled up with other samples. A unit holds the same fraction of every loader's batch.
        splitter = step.cursor.splitter
        sizes = splitter.totals if splitter else [piece.size if piece else 0 for piece in step.pieces]
        self._units = math.gcd(*sizes) or 1
        self._unit = [size // self._units if piece else 0 for size, piece in zip(sizes, step.pieces, strict=True)]
        self._smallest = min(filter(None, self._unit), default=1)
        self._seed = step.cursor.seed
        self._uniform, self._has_drawn_uniform = 0.5, False
        self._held: list[Callable[[range], LoadedBatch] | None] = []

    def alone(self, batch_size: int, cap: int | None, divide: bool) -> ProbeResult:
        """Blocks for no other rank.

        Args:
            divide: Whether batches may have to be divided. Otherwise only the step's side effects matter.
        """
        most = min(max(batch_size, _ENOUGH) if divide else batch_size, _MOST)
        within_cap = self._units if cap is None else max(1 + divide, cap // sum(self._unit))
        units = max(1, min(-(-most // self._smallest), self._units, within_cap))
        with self._conditions():
            report = self._attempt(units, divide)
            if report.effects is None and report.findings.indivisible and not report.findings.has_collective:
                # It has failed on these few samples, and its side effects are still to be found.
                whole = self._attempt(max(1, batch_size // self._smallest), divide=False, is_whole=True)
                findings = whole.findings.merged(report.findings)
                if whole.effects is None and not findings.has_collective:
                    findings = findings._replace(stateful=_UNKNOWN)
                return whole._replace(findings=findings)
            # A step that mixes samples up, or masks them, at random may not have done so yet.
            for uniform in (0.01, 0.99) if self._has_drawn_uniform and divide else ():
                self._uniform = uniform
                report = _merged(report, self._attempt(units, divide))
        return report

    def together(self) -> ProbeResult:
        """For a step that gathers: compare an equal split with an unequal one. Called on all ranks, and blocks."""
        world = self._caller.world
        each = max(2, -(-_GATHERED // self._smallest))
        # Larger slices come first, so that an index such as `rank * len(batch)` is wrong but never out of range.
        splits = [[each] * world.size, [each + 1, *[each] * (world.size - 2), each - 1]]
        spans = [range(sum(sizes[: world.rank]), sum(sizes[: world.rank + 1])) for sizes in splits]
        own: list[Observation] | Findings
        with self._conditions():
            try:
                self._hold(range(each * world.size))
                rehearsals = [self._rehearse(span, AllowedCollectives.OURS) for span in spans]
                later = self._rehearse_after(spans[0], rehearsals, AllowedCollectives.OURS)
                own = [each.observed for each in rehearsals]
            except BlockedCollective:
                own = for_collective(is_direct=True)
            except OutOfStep:
                own = Findings()
            except Exception as error:
                if lost_contact(error):
                    raise
                own = Findings(indivisible=_failure(error))
            try:
                everyone = world.channel.exchange("rehearsing a step", own)
            except OutOfStep:
                # This rank's step has failed, and that exchange has ended the gather that the others were in.
                everyone = world.channel.exchange("rehearsing a step", own)
        if failed := [each for each in everyone if isinstance(each, Findings)]:
            return ProbeResult(Findings().merged(*failed), {})
        judged = verdict.on_numbers(list(zip(*everyone, strict=True)), None)
        return self._report(judged, rehearsals, verdict.built_up(rehearsals, later, lambda: rehearsals[0]))

    def _attempt(self, units: int, divide: bool, is_whole: bool = False) -> ProbeResult:
        while True:
            try:
                return self._examine(units, divide and units > 1, is_whole)
            except BlockedCollective as blocked:
                return ProbeResult(for_collective(blocked.is_direct), {})
            except Exception as error:
                if not self._device.is_out_of_memory(error):
                    return ProbeResult(Findings(indivisible=_failure(error)), {})
            self._device.release()
            if units <= 2:
                return ProbeResult(Findings(), {}, is_sure=False)
            units = max(2, units // 2)

    def _examine(self, units: int, divide: bool, is_whole: bool) -> ProbeResult:
        splits = [[range(units)], [range(units, 2 * units - (units > 2 and not is_whole))]]
        if divide:
            splits = [[range(*pair) for pair in pairwise(accumulate(sizes, initial=0))] for sizes in _splits(units)]
        self._hold(range(max(split[-1].stop for split in splits)))
        rehearsed = [[self._rehearse(span, traced=divide) for span in split] for split in splits]
        again = cache(partial(self._rehearse, splits[0][0], traced=divide))
        judged = verdict.Verdict(None, {})
        if divide:
            observed = [[each.observed for each in split] for split in rehearsed]
            judged = verdict.on_numbers(observed, lambda: again().observed)
        rehearsals = [each for split in rehearsed for each in split]
        if not verdict.on_changes(rehearsals)[1]:
            return self._report(judged, rehearsals, None)
        later = self._rehearse_after(splits[0][0], rehearsals, AllowedCollectives.NONE)
        return self._report(judged, rehearsals, verdict.built_up(rehearsals, later, again))

    def _rehearse_after(self, span: range, rehearsals: Sequence[DryRun], allowed: AllowedCollectives) -> DryRun:
        """Repeat the first rehearsal, on a module that has kept what that one's samples left on it."""
        places = {(id(each.holder), each.key) for each in verdict.on_changes(rehearsals)[1]}
        after = [change for place, change in rehearsals[0].changes.items() if place in places]
        return self._rehearse(span, allowed, traced=False, after=after)

    def _report(
        self, judged: verdict.Verdict, rehearsals: Sequence[DryRun], built_up: verdict.AccumulatedAttribute | None
    ) -> ProbeResult:
        module, first = self._caller.host.module, rehearsals[0]
        counters, others = verdict.on_changes(rehearsals)
        statistics = {
            id(each) for layer in module.modules() if isinstance(layer, _NormBase) for each in layer.buffers()
        }
        weights = {id(each) for each in (*module.parameters(), *module.buffers())}
        written = {id(tensor): tensor for each in rehearsals for tensor, _ in each.written.values()}
        changed = {key for each in rehearsals for key, (_, checksum) in each.written.items() if checksum} - statistics
        steady = {key for key in changed if len({each.written.get(key, (0, 0))[1] for each in rehearsals}) == 1}
        counting = [written[key] for key in steady if written[key].numel() == 1 and not written[key].requires_grad]
        names = [self._holdings.names.get(key, "a tensor") for key in changed - steady]
        names += [built_up.name] if built_up else []
        host = self._caller.host
        is_read = host.hooks_read_batch or (first.has_outputs and host.hooks_read_outputs)
        kept = [each.name for each in others if each.holder is vars(module) and each.is_array and host.has_end_hooks]
        writes = changed - set(map(id, counting)) and (changed & weights or steady)
        findings = Findings(
            indivisible=judged.obstacle,
            single_call=_WRITES if writes else _kept(kept[0]) if kept else None,
            stateful=_state(min(names)) if names else None,
            loss_reads_state=_state(built_up.name) if built_up and built_up.is_read else None,
            has_counters=bool(counters or counting),
            has_loss_weight=LOSS in first.observed.values and first.observed.values[LOSS].weight is not None,
            hooks_need_each_step=_READ_BY_HOOK if is_read else None,
            needs_totals=judged.needs_totals,
        )
        effects = SideEffects(vars(module), counters, others, counting)
        is_sure = judged.is_sure and not written.keys() - changed - statistics
        return ProbeResult(findings, judged.rules, effects, is_sure, judged.may_be_clamped)

    def _hold(self, units: range) -> None:
        rng.seed_host(self._seed)
        self._held = [
            piece.samples.held(_rows(units, unit)).load if piece and piece.samples else None
            for piece, unit in zip(self._pieces, self._unit, strict=True)
        ]

    def _rehearse(
        self,
        span: range,
        allowed: AllowedCollectives = AllowedCollectives.NONE,
        traced: bool = True,
        after: Sequence[SideEffect] = (),
    ) -> DryRun:
        caller, holdings = self._caller, self._holdings
        with ExitStack() as stack:
            stack.callback(caller.host.savepoint(Scope.DRY_RUN))
            stack.enter_context(caller.host.rehearsal())
            stack.callback(Snapshot(holdings).rollback)
            for change in after:
                change.apply()
            snapshot, sandbox = Snapshot(holdings), Sandbox([*holdings.small, *holdings.large], self._uniform)
            stack.callback(sandbox.rollback)
            rng.seed_host(self._seed)
            with caller.host.uniform_draws(sandbox.constant_draw), sandbox:
                loaded = [
                    load(_rows(span, unit)) if load else None for load, unit in zip(self._held, self._unit, strict=True)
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
            return verdict.rehearsal_of(call, sandbox.precision, snapshot.changes(), written)

    @contextmanager
    def _conditions(self) -> Iterator[None]:
        """Batch normalisation uses its running statistics meanwhile. Those of a slice count as noise."""
        host, state = self._caller.host, rng.capture(self._device)
        rewind = self._holdings.generators_savepoint()
        eager = torch.compiler.set_stance("force_eager") if host.is_compiled else nullcontext()
        try:
            with eager, on_running_statistics(host.module):
                yield
        finally:
            rng.restore(state, self._device)
            rewind()


_READ_BY_HOOK = Obstacle(
    "a batch hook reads its batch, or more of the step's outputs than the loss", "do that in training_step"
)
_UNKNOWN = Obstacle("the step fails when it is rehearsed, so its side effects are not known")
_WRITES = Obstacle("the step changes parameters or buffers", "change them in on_train_batch_end")


def _merged(report: ProbeResult, other: ProbeResult) -> ProbeResult:
    """``other`` is from the same samples, with other random numbers."""
    rules = {name: dict(own) for name, own in report.rules.items()}
    for name, theirs in other.rules.items():
        own = rules.setdefault(name, {})
        for key, rule in theirs.items():
            if key not in own or (rule.is_sure and not own[key].is_sure):
                own[key] = rule
    may_be_clamped = report.may_be_clamped or other.may_be_clamped
    return report._replace(findings=report.findings.merged(other.findings), rules=rules, may_be_clamped=may_be_clamped)


def _kept(name: str) -> Obstacle:
    return Obstacle(f"the step leaves self.{name} where a batch hook may read it", "use it in the step itself")


def _state(name: str) -> Obstacle:
    return Obstacle(
        f"the step builds up self.{name} from the samples that its rank gets",
        "keep that in a torchmetrics metric, or work it out from self.global_step",
    )


def _failure(error: Exception) -> Obstacle:
    lines = str(error).strip().splitlines()
    return Obstacle(
        f"the step fails on a smaller batch ({type(error).__name__}: {lines[0][:120] if lines else ''})",
        "have it take a batch of any size",
    )


def _splits(most: int) -> tuple[list[int], list[int]]:
    """Two ways to split the same samples into batches of at most ``most``, and of two or more if that is possible."""
    if most == 3:
        return [3, 3], [2, 2, 2]
    smaller = max((most - 1) // 2, 2 if most >= 4 else 1)
    return [most], [most - smaller, smaller]


def _rows(units: range, unit: int) -> range:
    return range(units.start * unit, units.stop * unit)
