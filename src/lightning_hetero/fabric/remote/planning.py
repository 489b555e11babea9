"""Chooses how to split the batches of a loop that can repeat its steps, from what its earlier attempts have shown."""

from dataclasses import replace

from torch import nn

from lightning_hetero.base.log import logger
from lightning_hetero.comm.world import World
from lightning_hetero.data.loaders import LoaderSpec
from lightning_hetero.data.splitter import BatchSplitter, SplitMethod, micro_batches
from lightning_hetero.data.step import Step
from lightning_hetero.engine.findings import COLLECTIVE, SYNCHRONISED, Findings
from lightning_hetero.engine.planning import PlanConditions, RankSpeeds, SplitterFactory, slowness_of
from lightning_hetero.engine.settings import Settings
from lightning_hetero.engine.state_probe import CarriedState
from lightning_hetero.fabric.remote.findings import StepFindings
from lightning_hetero.parallel import batchnorm


class SplitRules:
    """Says how one group of ranks may split the batches of ``spec``. No method communicates."""

    def __init__(self, world: World, modules: nn.Module, findings: StepFindings, spec: LoaderSpec) -> None:
        self._world, self._modules, self._findings, self._spec = world, modules, findings, spec
        self.loader_batches, obstacle = -(-spec.total // spec.batch_size), findings.obstacle
        is_synchronised = batchnorm.has_sync_batchnorm(modules)
        self.single_call = SYNCHRONISED if is_synchronised else obstacle if obstacle == COLLECTIVE else None
        """Why every rank must call the step function exactly once in a step."""
        self.fixed_reason: str | None = None
        """Why there must be one rank for each loader batch."""
        if findings.state is CarriedState.IN_LOSS:
            self.fixed_reason = "the loss depends on each rank's earlier samples"
        elif self.single_call and obstacle:
            self.fixed_reason = f"{self.single_call.cause}, and needs equal batches"

    def make_splitter(self, settings: Settings) -> BatchSplitter:
        findings, size = self._findings, self._world.size
        stateful = findings.obstacle if (findings.state or 0) >= CarriedState.FROM_SAMPLES else None
        conditions = PlanConditions(
            Findings(findings.obstacle, self.single_call, stateful),
            has_local_batchnorm=batchnorm.has_batchnorm(self._modules) and self.single_call is not SYNCHRONISED,
            may_share_statistics=False,
        )
        speeds = RankSpeeds(slowness_of(self._world.places), self.loader_batches, extra_cpus=0)
        settings = replace(settings, global_batch_size=self._spec.total)
        # `LoaderLoss` already tells the user why a step is not sliced, so the factory's messages are dropped.
        factory = SplitterFactory(
            settings, speeds, "train", lambda _: None, lambda: conditions, start=None, costs=findings.costs
        )
        splitter = factory.make_splitter([self._spec], None)
        if splitter.method is SplitMethod.SLICED:
            splitter.set_caps([findings.caps.get(each) for each in findings.members], [not self.single_call] * size)
            splitter.balancer.start_within_caps()
        return splitter

    def lower_cap(self, step: Step, error: Exception) -> bool:
        """Have this rank, which has run out of memory, hold fewer samples at once. Otherwise add why to ``error``."""
        findings, held, count = self._findings, step.micro_batches[0].size, len(step.micro_batches)
        member, equal, half = findings.members[self._world.rank], -(-step.total // self._world.size), max(held // 2, 1)
        if step.method is not SplitMethod.SLICED:
            cap = held if count > 1 and member not in findings.caps else None
        elif not self.single_call and len(micro_batches((range(step.count),), half, step.cursor.floor)) > count:
            cap = half
        else:
            # A smaller share may still fit.
            cap = max(equal, held * 3 // 4) if equal < held <= findings.caps.get(member, held) else None
        if cap:
            findings.caps[member] = cap
            logger.warning(f"rank {self._world.rank} ran out of memory, and now holds at most {cap} samples at once.")
        else:
            obstacle = findings.obstacle or self.single_call
            why = obstacle.cause if obstacle else "BatchNorm needs that many samples"
            more = f", and cannot be divided, because {why}. Lower batch_size" * (held > 1)
            error.add_note(f"hetero: a batch of {held} does not fit{more}.")
        return bool(cap)
