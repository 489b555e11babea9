"""Requests a run's data loaders, wraps them, and opens them for the current set of ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import override

from lightning_hetero.balance.balancer import remap_state
from lightning_hetero.base.errors import RankFailure
from lightning_hetero.base.state import Stateful
from lightning_hetero.comm.channel import Channel
from lightning_hetero.data.adapter import GlobalBatch, LoaderAdapter
from lightning_hetero.data.splitter import SplitMethod
from lightning_hetero.data.steps import StepSequence
from lightning_hetero.devices import rng, threads
from lightning_hetero.elastic.membership import Membership
from lightning_hetero.engine.planning import PlanConditions, RankSpeeds, SplitterFactory, slowness_of
from lightning_hetero.engine.randomness import RngManager
from lightning_hetero.engine.settings import Settings
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.loop import Loop
from lightning_hetero.parallel.batchnorm import has_training_batchnorm


class LoaderManager(Stateful):
    """Manages the loaders of all stages. All ranks call each method together, and it may block for the others.

    Args:
        say: Shows a message to the user, once.
    """

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        channel: Channel,
        membership: Membership,
        randomness: RngManager,
        loops: Mapping[str, Loop],
        say: Callable[[str], None],
    ) -> None:
        self.global_batch = GlobalBatch(settings.global_batch_size, membership.default_loader_batches)
        self.world_size: int = trainer.world_size
        """The number of ranks that the loaders are open for."""
        self.costs: dict[str, Any] | None = None
        """The balancer's state from before the current training loaders, measured in this fit or an earlier one."""
        self.syncs_batchnorm = False
        """Whether BatchNorm takes its statistics from the global batch at every step."""
        self.takes_local_steps: Callable[[], bool] = lambda: False
        """Returns whether the ranks take local steps."""
        self.loader_rng_state: dict[str, Any] | None = None
        """The random state in which the training loaders were made."""
        self.members_without_cpus: list[int] | None = None
        """The members that are left once the added CPUs sit out. The loaders stay valid for them."""
        self.on_request: Callable[[], None] = lambda: None
        """Called before the training loaders are requested."""
        self._trainer, self._settings, self._channel, self._membership = trainer, settings, channel, membership
        self._randomness, self._loops, self.say = randomness, loops, say
        uses_sampler = patches.uses_distributed_sampler(trainer)
        self._adapter = LoaderAdapter(
            channel, self.global_batch, membership.default_loader_batches, settings.stream, uses_sampler, say
        )
        self._planned_for = membership.quorum.numbers
        self._earlier_costs: dict[tuple[int, ...], dict[str, Any]] = {}
        """The balancer's state for each set of members that may come together again."""
        self._training_mode = ""
        self._fixed_loaders: Any = None
        self._has_regrouped = self._validation_is_stale = False

    @property
    def training_steps(self) -> StepSequence | None:
        return self._loops["train"].steps

    @property
    def fixed_ranks_reason(self) -> str | None:
        """The reason why the loaders work only with the ranks that they were made for, or ``None``."""
        loop = self._loops["train"]
        splitter = loop.steps and loop.steps.cursors[0].splitter
        findings = loop.inspector.findings
        obstacle = findings.single_call or findings.loss_reads_state
        obstacle = obstacle if splitter and splitter.method is SplitMethod.EQUAL else None
        return self._adapter.fixed_ranks_reason or (
            obstacle and f"each rank runs one whole loader batch, and {obstacle.cause}"
        )

    @property
    def cannot_continue_because(self) -> str | None:
        """The reason why the loaders cannot continue after a change of ranks, or ``None``."""
        membership, numbers = self._membership, sorted(self._membership.quorum.numbers)
        is_whole = not membership.has_driver and len(numbers) == membership.starting_size
        return None if is_whole or numbers == self.members_without_cpus else self.fixed_ranks_reason

    @property
    def reads_own_data(self) -> bool:
        return self._adapter.fixed_ranks_reason is not None

    @property
    def subsets(self) -> list[int]:
        """A checksum of the ``Subset`` datasets in each training loader."""
        return self._adapter.subsets

    def pin(self, shares: Sequence[float]) -> None:
        """Fix the ranks' shares for all loaders that are opened after this call."""
        self._settings = replace(self._settings, shares=tuple(shares))

    def request(self, stage: str, request: Callable[[], Any]) -> Any:
        """Call the user's dataloader hook, with rank 0's random state on every rank."""
        with self._randomness.from_rank_zero_state():
            if stage == "train":
                self.global_batch.new_loaders()
                self._adapter.subsets = []
                self.loader_rng_state = rng.capture()
                self.on_request()
            return request() if self._fixed_loaders is None else self._fixed_loaders

    @contextmanager
    def reusing(self, loaders: Any) -> Iterator[None]:
        """Make `request` return ``loaders``, since the user's hook might return other data if called again."""
        self._fixed_loaders = loaders
        try:
            yield
        finally:
            self._fixed_loaders = None

    def prepare(self, stage: str, loader: Any) -> Any:
        prepared = self._adapter.prepare(loader, stage, self._randomness.shuffle_seed)
        if (self._has_regrouped or self._membership.lost_slots) and self.cannot_continue_because:
            raise RankFailure(
                f"The ranks have changed, and the run cannot go on because {self.cannot_continue_because}."
            )
        return prepared

    def open(self, stage: str, loaders: Sequence[Any], mode: str) -> None:
        """Create the stage's sequence of steps over ``loaders``, unless those are already open."""
        loop, training = self._loops[stage], stage == "train"
        if loop.loaders is loaders:
            return
        loop.inspector.add_shared_findings(self._channel.broadcast("opening loaders", loop.inspector.findings))
        self._close(loop)
        learned = self._loops["train"].steps
        start = learned.balancer.sizes if not training and learned and learned.balancer else None
        members, _, _ = quorum = self._membership.quorum
        if self._membership.is_joining and self._channel.size == 1:
            settings = replace(self._settings, shares=None, max_batch_size=None)
        else:
            settings = self._settings.for_slots([member.slot for member in members])
        factory = SplitterFactory(
            settings,
            self._rank_speeds(),
            stage,
            self.say,
            partial(self._conditions, loop),
            start=start if start and len(start) == self._channel.size else None,
            costs=self._costs_for(quorum.numbers) if training else None,
        )
        loop.loaders, loop.steps = (
            loaders,
            StepSequence(loaders, mode, self._channel, factory.make_splitter, not training),
        )
        if training:
            self._training_mode = mode
            self._share_cores(sum(getattr(each.original, "num_workers", 0) for each in loop.steps.sources))

    @override
    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        trainer, steps = self._trainer, self.training_steps
        return {
            "world_size": self.world_size,
            "global_batch_size": self.global_batch.size,
            "loader_batch_size": self.global_batch.loader_batch_size,
            "loaders": {
                "epochs": patches.reload_epochs(trainer),
                "rng": self.loader_rng_state if trainer.reload_dataloaders_every_n_epochs else None,
                "subsets": self.subsets,
            },
            "costs": steps.balancer.state_dict() if steps and steps.balancer else self.costs,
        }

    @override
    def load_checkpoint(self, state: dict[str, Any]) -> None:
        self.costs = state["costs"]
        if state["global_batch_size"]:
            reloading = bool(self._trainer.reload_dataloaders_every_n_epochs)
            self.global_batch.keep(state["global_batch_size"], state["loader_batch_size"], reloading)

    @override
    def transfer_state(self) -> dict[str, Any]:
        return {"global batch": self.global_batch.state_dict(), "rng": self.loader_rng_state}

    @override
    def load_transfer(self, state: dict[str, Any]) -> None:
        self.global_batch.load_state_dict(state["global batch"])
        rng.restore(state["rng"])

    def suspend(self) -> None:
        """Stop the loaders' workers, on a rank that is about to sit out. This is local."""
        patches.restart_fetcher(self._trainer)
        for each in self._loops.values():
            if each.steps:
                each.steps.close()
        self._remember_costs()
        self._loops["train"].seen *= bool(patches.batches_done(self._trainer))

    def reopen(self, trains: bool = True) -> None:
        """Open the loaders for a new set of ranks, at the batch that the training loop has reached.

        Args:
            trains: Whether any more steps follow. If not, the loaders stay as they are.
        """
        self.world_size = self._channel.size
        if not trains:
            self._share_cores(0)
            return
        loop, quorum = self._loops["train"], self._membership.quorum
        patches.restart_fetcher(self._trainer)
        for each in self._loops.values():
            self._close(each)
        self._has_regrouped = self._validation_is_stale = True
        own = (self.costs, self._planned_for, self._earlier_costs)
        self.costs, self._planned_for, self._earlier_costs = self._channel.broadcast("opening loaders", own)
        if quorum.newcomers and self._membership.has_driver:
            self._adapter.subsets = []
            for loader in loop.loaders:
                self._adapter.prepare(loader, "train", self._randomness.shuffle_seed)
            if len(set(lengths := self._channel.exchange("opening loaders", self._trainer.num_training_batches))) > 1:
                raise ValueError(f"The ranks count {lengths} steps in this epoch. Give the sampler a fixed length.")
        self.open("train", list(loop.loaders), self._training_mode)

    def before_validation(self) -> None:
        if self._validation_is_stale:
            patches.prepare_validation_again(self._trainer, self.reusing)
            self._validation_is_stale = False

    def _rank_speeds(self) -> RankSpeeds:
        membership = self._membership
        on_cpu = sum(place.device == "cpu" for place in membership.quorum.places)
        extra_cpus = min(membership.extra_cpus, on_cpu)
        return RankSpeeds(slowness_of(membership.quorum.places), membership.default_loader_batches, extra_cpus)

    def _share_cores(self, loader_workers: int) -> None:
        """Divide a node's CPU cores between its current ranks, and the loader workers of those on GPUs."""
        places, rank = self._membership.quorum.places, self._membership.quorum.rank
        has_allocation = self._membership.has_driver and all(place.device == "cpu" for place in places)
        # A joining rank opens its loaders alone at first, and again with the others.
        if has_allocation or self._channel.size != len(places):
            return
        if self._has_regrouped and patches.is_compiled(self._trainer.lightning_module):
            return  # Changing the number of threads would make torch.compile recompile the model.
        workers = self._channel.exchange("opening loaders", loader_workers)
        here = [other for other, place in enumerate(places) if place.node == places[rank].node]
        kinds = [places[other].kind.kind for other in here]
        feeding = sum(workers[other] for other in here if places[other].device != "cpu")
        threads.change_budget(threads.budgets(kinds, threads.usable_cores(), feeding)[here.index(rank)])

    def _conditions(self, loop: Loop) -> PlanConditions:
        module, trained = self._trainer.lightning_module, self._loops["train"].inspector.findings
        if loop.stage != "train":
            # Evaluation tends to compute the training loss, and its first step may be too short for that.
            loss_needs_equal_batches = trained.has_collective and trained.indivisible
            return PlanConditions(
                loop.inspector.findings.merged(trained) if loss_needs_equal_batches else loop.inspector.findings
            )
        has_local_batchnorm = not self.syncs_batchnorm and has_training_batchnorm(module)
        return PlanConditions(
            trained,
            self._trainer.accumulate_grad_batches,
            has_local_batchnorm,
            patches.is_compiled(module),
            self.takes_local_steps(),
            loop.framework.hooks_read_batch,
        )

    def _close(self, loop: Loop) -> None:
        if loop.steps:
            loop.steps.close()
            if loop.stage == "train":
                self._remember_costs()
        loop.steps = None

    def _remember_costs(self) -> None:
        if (steps := self.training_steps) and steps.balancer:
            self.costs = steps.balancer.state_dict()
            if not (self._membership.has_driver or self._membership.is_joining) and steps.balancer.costs():
                self._earlier_costs[tuple(self._planned_for)] = self.costs

    def _costs_for(self, members: list[int]) -> dict[str, Any] | None:
        """Return the saved balancer state, rearranged for ``members`` if the ranks have changed."""
        before, self._planned_for = self._planned_for, members
        if before != members and tuple(members) in self._earlier_costs:
            self.costs = self._earlier_costs[tuple(members)]
        elif self.costs and before != members and len(before) == len(self.costs["sizes"]):
            self.costs = remap_state(self.costs, [before.index(each) if each in before else None for each in members])
        return self.costs
