"""Decide when to probe a loop's step with dry runs, and keep what the probes have found."""

from collections.abc import Hashable
from enum import IntEnum

from lightning_hetero.data.step import Step
from lightning_hetero.engine.call import WHOLE, Name, Rules, StepCall
from lightning_hetero.engine.caller import StepCaller
from lightning_hetero.engine.effects import SideEffects
from lightning_hetero.engine.findings import CLAMPED, SYNCHRONISED, Findings, Obstacle
from lightning_hetero.engine.pooling import TermKey
from lightning_hetero.engine.probe import Probe, ProbeResult

_FREE_RECHECKS = 4  # After this many, rechecks get ever rarer, since a data-dependent model keeps taking new paths.


class Recheck(IntEnum):
    """The action needed after a real call that differs from what the latest probe saw."""

    NONE = 0
    PROBE = 1
    """The call ran other code. Its result stands if another probe finds nothing new."""
    RERUN = 2
    """The call has a term without a rule, or could not finish, so the step must be run again."""


class StepInspector:
    """Holds the findings, pooling rules and side effects of one loop's step. Only `inspect` waits for other ranks."""

    def __init__(self, caller: StepCaller) -> None:
        self.findings = Findings()
        """These findings are the same on all ranks."""
        self.rules: Rules = {}
        self.effects = SideEffects(vars(caller.framework.module))
        self.is_stale = True
        """Whether a probe is due at the next step that allows one. The value is the same on all ranks."""
        self._caller = caller
        self._local_findings = Findings()
        self._has_probed_splits = self._just_probed = False
        self._is_sure, self._steps = True, 0
        self._paths: set[tuple[int, int]] = set()
        self._sites_without_rule: set[tuple[Name, Hashable]] = set()
        self._labels: dict[tuple[Name, TermKey], TermKey] = {}
        self._rechecks = 0

    @property
    def obstacle(self) -> Obstacle | None:
        """The reason, if this rank knows one, why it cannot split a batch into micro-batches."""
        return self.findings.against_micro_batches or self._local_findings.against_micro_batches

    @property
    def can_dry_run_alone(self) -> bool:
        """Whether one rank can call the step once more in the middle of a real step."""
        findings = self.findings
        return findings.single_call in (None, SYNCHRONISED) and not findings.has_collective

    def expire(self) -> None:
        """Make a new probe due. All ranks call this at the same step."""
        self.is_stale, self._has_probed_splits = True, False

    def reset(self) -> None:
        """Forget the rules and make a probe due, so that this rank matches one that has just joined."""
        self.rules, self._labels, self._sites_without_rule, self._steps = {}, {}, set(), 0
        self.expire()

    def start_step(self) -> None:
        """Repeat an uncertain probe at steps 2, 3, 5, 9... All ranks call this wherever they could probe together."""
        self._steps, self._just_probed = self._steps + 1, False
        self.is_stale |= not self._is_sure and (self._steps - 1).bit_count() == 1

    def inspect(self, step: Step, batch_size: int, cap: int | None, divide: bool) -> None:
        """Probe the step and merge the ranks' findings. All ranks call this, and it waits for all of them."""
        probe, has_samples = Probe(self._caller, step), step.can_collate and step.first.size > 0
        divide = divide and not self.findings.indivisible
        result = probe.run_local(batch_size, cap, divide) if has_samples else ProbeResult(Findings(), {})
        all_have_samples = self._exchange_findings(result, has_samples)
        if self.findings.has_collective and divide and not self.findings.indivisible and all_have_samples:
            self._exchange_findings(result := probe.run_collective(), has_samples)
        self._adopt(result, divide)
        self.is_stale = False

    def find_micro_batch_obstacle(self, step: Step, cap: int) -> Obstacle | None:
        """Return why the step cannot run as micro-batches. Probe on this rank alone if that is not yet known."""
        if not step.can_collate:
            return Obstacle("its loader makes batches in a way of its own")
        if not (self._has_probed_splits or self.obstacle):
            result = Probe(self._caller, step).run_local(cap, cap, divide=True)
            # In evaluation, whatever a step accumulates covers only the rank's own batches in any case.
            stateful = None if step.cursor.evaluates else result.findings.stateful
            self._local_findings = self._local_findings.merged(
                result.findings._replace(stateful=stateful, hooks_need_each_step=None)
            )
            self._adopt(result, divided=True)
        return self.obstacle

    def add_shared_findings(self, findings: Findings) -> None:
        """Add ``findings`` to the shared findings. All ranks must call this with the same value."""
        self.findings = self.findings.merged(findings)

    def note(self, findings: Findings) -> None:
        """Keep ``findings`` that only this rank has, until the next probe shares them."""
        self._local_findings = self._local_findings.merged(findings)

    def recheck_for(self, call: StepCall, has_new_effects: bool) -> Recheck:
        """Label a real call's terms, and return the recheck that any difference from earlier calls needs."""
        without_rule, path = (
            call.label(self.rules) - self._sites_without_rule,
            call.tracer.path if call.tracer else (0, 0),
        )
        is_new = has_new_effects or (call.tracer is not None and path not in self._paths)
        self._paths.add(path)
        self._sites_without_rule |= without_rule
        if self._just_probed or not (without_rule or is_new):
            return Recheck.NONE
        if any(not name for (name, _), _ in without_rule):
            return Recheck.RERUN
        self._rechecks += 1
        if self._rechecks > _FREE_RECHECKS and self._rechecks.bit_count() > 1:
            return Recheck.NONE
        return Recheck.RERUN if without_rule else Recheck.PROBE

    def _exchange_findings(self, result: ProbeResult, has_samples: bool) -> bool:
        """Merge the ranks' findings, and return whether all had samples for a dry run. Wait for all ranks."""
        keys = {name: list(rules) for name, rules in result.rules.items()}
        own = (self._local_findings.merged(result.findings), result.is_sure, result.may_be_clamped, has_samples, keys)
        everyone = self._caller.world.channel.exchange("making a dry run of a step", own)
        findings, are_sure, clamps, have_samples, their_keys = zip(*everyone, strict=True)
        for name, own_keys in keys.items():
            # Library versions differ in line numbers, so terms take the keys of the first rank that has them all.
            first = next(each[name] for each in their_keys if len(each.get(name, ())) == len(own_keys) and name in each)
            if set(first) != set(own_keys):
                self._labels |= {(name, key): label for key, label in zip(own_keys, first, strict=True)}
        self.findings, self._is_sure = self.findings.merged(*findings), all(are_sure)
        if any(clamps) and not self.can_dry_run_alone:
            self.add_shared_findings(Findings(indivisible=CLAMPED))
        return all(have_samples)

    def _adopt(self, result: ProbeResult, divided: bool) -> None:
        """Adopt a probe's rules and side effects. Earlier rules stay, for a term that appears only now and then."""
        for name, rules in result.rules.items():
            old = self.rules.get(name, {})
            kept = {
                key: rule for key, rule in old.items() if key != WHOLE and all(key.site != new.site for new in rules)
            }
            self.rules[name] = {} if WHOLE in rules else kept
            for key, rule in rules.items():
                # A rule that was certain stays if the latest samples left its term at zero.
                known = old[key] if key in old and old[key].is_sure and not rule.is_sure else rule
                self.rules[name][key] = known._replace(label=self._labels.get((name, key), rule.label))
        self.effects = result.effects or self.effects
        self._has_probed_splits |= divided
        self._just_probed = True
