"""Keeping up what is known about a loop's step: when to probe it, and what the probes have found."""

from collections.abc import Hashable
from enum import IntEnum

from lightning_hetero.data.step import Step
from lightning_hetero.engine.call import WHOLE, Name, Rules, StepCall
from lightning_hetero.engine.caller import StepCaller
from lightning_hetero.engine.effects import SideEffects
from lightning_hetero.engine.findings import CLAMPED, SYNCHRONISED, Findings, Obstacle
from lightning_hetero.engine.pooling import TermKey
from lightning_hetero.engine.probe import Probe, ProbeResult

_FREE_RECHECKS = 4  # A model whose path depends on its data has no end of them, so later ones count ever less often.


class Recheck(IntEnum):
    """What must follow a real call that differs from what the latest probe saw."""

    NONE = 0
    PROBE = 1
    """It ran other code. Its result stands if another probe finds nothing new."""
    RERUN = 2
    """It has a term without a rule, or could not be finished, so that it must be run again."""


class StepInspector:
    """Serves one loop."""

    def __init__(self, caller: StepCaller) -> None:
        self.findings = Findings()
        """What all ranks know."""
        self.rules: Rules = {}
        self.effects = SideEffects(vars(caller.host.module))
        self.is_stale = True
        """Whether the next step that can be probed must be. All ranks hold the same."""
        self._caller = caller
        self._own = Findings()
        self._has_divided = self._just_probed = False
        self._is_sure, self._steps = True, 0
        self._paths: set[tuple[int, int]] = set()
        self._unruled: set[tuple[Name, Hashable]] = set()
        self._labels: dict[tuple[Name, TermKey], TermKey] = {}
        self._rechecks = 0

    @property
    def obstacle(self) -> Obstacle | None:
        """Why this rank cannot cut a batch into micro-batches, as far as it knows."""
        return self.findings.against_micro_batches or self._own.against_micro_batches

    @property
    def can_rehearse_alone(self) -> bool:
        """Whether one rank can call the step once more in the middle of a real step."""
        findings = self.findings
        return findings.single_call in (None, SYNCHRONISED) and not findings.has_collective

    def expire(self) -> None:
        """Have the step probed again. Called on all ranks together."""
        self.is_stale, self._has_divided = True, False

    def reset(self) -> None:
        """Forget what a rank that has just joined does not know."""
        self.rules, self._labels, self._unruled, self._steps = {}, {}, set(), 0
        self.expire()

    def start_step(self) -> None:
        """Called on all ranks, at each step at which they could probe together."""
        self._steps, self._just_probed = self._steps + 1, False
        self.is_stale |= not self._is_sure and (self._steps - 1).bit_count() == 1

    def inspect(self, step: Step, batch_size: int, cap: int | None, divide: bool) -> None:
        """Probe the step on all ranks, and merge what they find. Blocks."""
        probe, has_samples = Probe(self._caller, step), step.can_collate and step.first.size > 0
        divide = divide and not self.findings.indivisible
        report = probe.alone(batch_size, cap, divide) if has_samples else ProbeResult(Findings(), {})
        all_have_samples = self._share(report, has_samples)
        if self.findings.has_collective and divide and not self.findings.indivisible and all_have_samples:
            self._share(report := probe.together(), has_samples)
        self._take(report, divide)
        self.is_stale = False

    def obstacle_to_cutting(self, step: Step, cap: int) -> Obstacle | None:
        """Find out, if that has not been needed so far. No other rank takes part."""
        if not step.can_collate:
            return Obstacle("its loader makes batches in a way of its own")
        if not (self._has_divided or self.obstacle):
            report = Probe(self._caller, step).alone(cap, cap, divide=True)
            # In evaluation, what a step builds up is a tally of the rank's own batches in any case.
            stateful = None if step.cursor.evaluates else report.findings.stateful
            self._own = self._own.merged(report.findings._replace(stateful=stateful, hooks_need_each_step=None))
            self._take(report, divided=True)
        return self.obstacle

    def agree_on(self, findings: Findings) -> None:
        """Take what all ranks have come to know together."""
        self.findings = self.findings.merged(findings)

    def note(self, findings: Findings) -> None:
        """Keep what this rank has come across, for the next probe to pass on."""
        self._own = self._own.merged(findings)

    def recheck_for(self, call: StepCall, has_new_effects: bool) -> Recheck:
        """Give a real call's numbers their readings, and compare it with the calls before it."""
        unruled, path = call.label(self.rules) - self._unruled, call.tracer.path if call.tracer else (0, 0)
        is_new = has_new_effects or (call.tracer is not None and path not in self._paths)
        self._paths.add(path)
        self._unruled |= unruled
        if self._just_probed or not (unruled or is_new):
            return Recheck.NONE
        if any(not name for (name, _), _ in unruled):
            return Recheck.RERUN
        self._rechecks += 1
        if self._rechecks > _FREE_RECHECKS and self._rechecks.bit_count() > 1:
            return Recheck.NONE
        return Recheck.RERUN if unruled else Recheck.PROBE

    def _share(self, report: ProbeResult, has_samples: bool) -> bool:
        """Merge what the ranks have found. Returns whether they all had samples to rehearse on."""
        keys = {name: list(rules) for name, rules in report.rules.items()}
        own = (self._own.merged(report.findings), report.is_sure, report.may_be_clamped, has_samples, keys)
        everyone = self._caller.world.channel.exchange("rehearsing a step", own)
        findings, are_sure, clamps, have_samples, their_keys = zip(*everyone, strict=True)
        for name, own_keys in keys.items():
            # Another release of a library has other line numbers, so terms go by those of the first rank that has them.
            first = next(each[name] for each in their_keys if len(each.get(name, ())) == len(own_keys) and name in each)
            if set(first) != set(own_keys):
                self._labels |= {(name, key): label for key, label in zip(own_keys, first, strict=True)}
        self.findings, self._is_sure = self.findings.merged(*findings), all(are_sure)
        if any(clamps) and not self.can_rehearse_alone:
            self.agree_on(Findings(indivisible=CLAMPED))
        return all(have_samples)

    def _take(self, report: ProbeResult, divided: bool) -> None:
        """Earlier rules stay, for a term that comes only now and then."""
        for name, rules in report.rules.items():
            old = self.rules.get(name, {})
            kept = {
                key: rule for key, rule in old.items() if key != WHOLE and all(key.site != new.site for new in rules)
            }
            self.rules[name] = {} if WHOLE in rules else kept
            for key, rule in rules.items():
                # What was surely known of a term holds, if the latest samples left it at zero.
                known = old[key] if key in old and old[key].is_sure and not rule.is_sure else rule
                self.rules[name][key] = known._replace(label=self._labels.get((name, key), rule.label))
        self.effects = report.effects or self.effects
        self._has_divided |= divided
        self._just_probed = True
