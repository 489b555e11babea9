"""Lightning's launcher hook on a rank. Every call of fit, validate, test or predict passes through it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch.distributed as dist

from lightning_hetero.base.interrupts import deferred_interrupt
from lightning_hetero.comm.backends import RankLocation
from lightning_hetero.comm.errors import Regrouped, is_secondary
from lightning_hetero.comm.world import World
from lightning_hetero.devices import choice
from lightning_hetero.elastic.membership import Member, Membership, Quorum
from lightning_hetero.launchers import start
from lightning_hetero.launchers.command import is_interactive
from lightning_hetero.launchers.failure_detector import FailureDetector
from lightning_hetero.launchers.job import Job
from lightning_hetero.launchers.job_membership import JobMembership
from lightning_hetero.launchers.surviving_membership import SurvivingMembership
from lightning_hetero.lightning import patches
from lightning_hetero.lightning.accelerator import HeteroAcceleratorMixin
from lightning_hetero.lightning.execution import execute
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.ranks import RankLocator, launch_env_of
from lightning_hetero.lightning.recovery import rescue
from lightning_hetero.lightning.run.recording import record_folder
from lightning_hetero.lightning.run.run import Run
from lightning_hetero.lightning.strategy_base import StrategyBase
from lightning_hetero.monitor.record import RecordWriter
from lightning_hetero.parallel.sharding.state import is_sharded

_AFTER_LOSS = (
    "{size} of the job's {starting} ranks are left, and the default global batch still counts all {starting}. If your "
    "code computes `batch_size` from `world_size`, the global batch has grown. Pass global_batch_size to prevent that."
)


def needs_workers(strategy: StrategyBase) -> bool:
    """Return whether the Trainer names several devices in a process that cannot be rerun, such as a notebook's."""
    return strategy.num_processes > 1 and is_interactive() and not start.is_rank() and not launch_env_of(strategy)


class RankLauncher:
    """The launcher for ranks that each run the whole script."""

    is_interactive_compatible = True

    def __init__(self, strategy: StrategyBase) -> None:
        self._strategy = strategy
        self._locator = RankLocator(strategy)
        self._save: Callable[[], None] | None = None
        self._world: World | None = None

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer, **kwargs: Any) -> Any:
        """Run ``function``. Every rank calls this and waits for the others. An error raises on all or ends the job."""
        strategy = self._strategy
        with self._recording(trainer), self._locator.job() as job:
            try:
                return self._run(partial(function, *args, **kwargs), trainer, job)
            except BaseException as error:
                if job is None or (raised := self._fail(error, trainer, job.detector)) is error:
                    raise
                raise raised from None
            finally:
                self._save = self._world = None
                strategy.detector = job.detector if job else None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned loader worker may be sent the Trainer in the middle of a run.
        return vars(self) | {"_save": None, "_world": None}

    def _fail(self, error: BaseException, trainer: Trainer, detector: FailureDetector) -> BaseException:
        """Save what this rank holds if the job is over, and return what it should raise."""

        def save() -> None:
            # While rank 0 sits out, the ranks of a node that has been dropped may have the only trained weights.
            if self._save and (not detector.is_lost or self._strategy.lacks_rank_zero):
                with detector.saving(error):
                    self._save()

        def collect_shards() -> None:
            """Make the state whole for the user's ``on_exception`` hooks, which run when the other ranks are gone."""
            if has_shards:
                with deferred_interrupt(), detector.saving(error), suppress(OSError):
                    rescue.collect_shards(trainer)

        has_shards = any(map(is_sharded, self._strategy.optimizers))
        # Saving comes first, since telling the others takes seconds, and a launcher may kill this rank meanwhile.
        if is_secondary(error):
            save()
        raised = detector.fail(error, collect_shards)
        if self._world and not detector.cause:
            self._world.close_after_error()
        is_own = isinstance(error, Exception) and not is_secondary(error)
        # A rank ends the ranks that it has started, and so cannot leave the checkpoint to them. Nor do they have its
        # shards.
        is_needed = self._strategy.local_rank == 0 or has_shards
        if is_own and (isinstance(error, MemoryError) or (detector.cause and is_needed)):
            save()
        return raised

    def _run(self, function: Callable[[], Any], trainer: Trainer, job: Job | None) -> Any:
        strategy = self._strategy
        settings = strategy.settings
        locations, backend, extra_cpus, remarks = self._locator.locate(
            job, choice.adds_cpu(patches.devices_flag(trainer))
        )
        remarks += self._unused_devices(job, trainer)
        membership = self._membership(job, locations)
        self._locator.connect(job, membership.quorum.role, backend)
        if membership.lost_slots:
            strategy.apply_quorum(membership)
            remarks.append(_AFTER_LOSS.format(size=strategy.world_size, starting=membership.starting_size))
        if job:
            membership.address, membership.extra_cpus = job.address, extra_cpus
        run = Run(trainer, settings, backend, membership, partial(setattr, self, "_world"))
        for remark in remarks:
            run.display.say(remark)
        if not job:
            return execute(trainer, run, function)
        job.detector.step_seconds = lambda: run.seconds_between_exchanges
        try:
            result = execute(trainer, run, function, job.detector.expect_termination, job.detector.note_step_ended)
        except (Exception, Regrouped):
            since = run.recovery.all_ranks_seen_at
            if run.standby and (step := run.standby.left_at) is not None:
                self._save = partial(rescue.save_after_sitting_out, trainer, since, step)
            elif run.recovery.has_trained:
                self._save = partial(rescue.save_alone, trainer, job.role.rank, since, run.recovery.is_applying)
            raise
        finally:
            job.detector.step_seconds = lambda: 0.0
            if isinstance(membership, SurvivingMembership):
                membership.stop_recovering()
        if isinstance(membership, SurvivingMembership):
            membership.report_end(run.commits.quorum_request())
        job.detector.end()
        return result

    def _membership(self, job: Job | None, locations: list[RankLocation]) -> Membership:
        settings, slots = self._strategy.settings, range(len(locations))
        quorum = Quorum(tuple(map(Member, slots, slots, locations)), self._strategy.global_rank)
        if job and job.survives and (job.owns_default_group or not dist.is_initialized()):
            return SurvivingMembership(quorum, job, settings.timeout)
        if job and len(slots) > 1 and settings.shares is None:
            return JobMembership(quorum, job)
        return Membership(quorum, len(slots), job.detector.aborter if job else None)

    @contextmanager
    def _recording(self, trainer: Trainer) -> Iterator[None]:
        """Keep the run's record, and end it with the error that the caller gets, which names the first cause."""
        strategy, is_fit = self._strategy, trainer.state.fn == "fit"
        record = RecordWriter(partial(record_folder, trainer))
        strategy.add_to_record = record.add
        try:
            yield
        except BaseException as error:
            record.end(None if patches.is_tuner_exit(error) else error, is_fit and strategy.is_global_zero)
            raise
        else:
            record.end(None)
        finally:
            strategy.add_to_record = None

    def _unused_devices(self, job: Job | None, trainer: Trainer) -> list[str]:
        if isinstance(patches.devices_flag(trainer), choice.AutoDevices):
            return [f"not using {device}: {reason}." for device, reason in choice.unusable().items()]
        if isinstance(self._strategy.accelerator, HeteroAcceleratorMixin) or (job and not job.local):
            return []
        unused = ", ".join(str(device) for device in choice.present() if device not in self._locator.named)
        remark = f"not using {unused}. Trainer(accelerator='hetero', devices='auto') uses every device here."
        return [remark] if unused else []
