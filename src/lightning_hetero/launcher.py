"""Lightning's launcher hook on a rank: every call of fit, validate, test or predict passes through here."""

import gc
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from lightning_hetero import compat
from lightning_hetero.accelerator import AnyDevice
from lightning_hetero.comm import nccl
from lightning_hetero.comm.backends import Place, choose_backend, trusted_networks
from lightning_hetero.comm.errors import Regrouped
from lightning_hetero.comm.world import World
from lightning_hetero.devices import choice
from lightning_hetero.devices.power import staying_awake
from lightning_hetero.launch import seating, start
from lightning_hetero.launch.command import is_interactive
from lightning_hetero.launch.job import Job
from lightning_hetero.launch.membership import Lineup, Member, Membership
from lightning_hetero.launch.nodes import Site
from lightning_hetero.launch.outside import Outside, detect
from lightning_hetero.launch.siblings import Siblings
from lightning_hetero.launch.watch import Watch, is_echo
from lightning_hetero.recovery import rescue
from lightning_hetero.run.loop import duration
from lightning_hetero.run.parts import Run

if TYPE_CHECKING:
    from lightning_hetero.strategy import Hooks

_TERMINATED = 128 + signal.SIGTERM
_STOCK_ENVIRONMENTS = ("LightningEnvironment", "TorchElasticEnvironment", "SLURMEnvironment", "MPIEnvironment")


def needs_workers(strategy: "Hooks") -> bool:
    """Whether the Trainer names several devices in a process that cannot be run again, such as a notebook's."""
    return strategy.num_processes > 1 and is_interactive() and not start.is_rank() and not outside_of(strategy)


def outside_of(strategy: "Hooks") -> Outside | None:
    """What the launcher that started this process has told it, if one did."""
    environment = strategy.cluster_environment
    assert environment is not None
    name, found = type(environment).__name__, None
    if name in _STOCK_ENVIRONMENTS:
        # Passing a LightningEnvironment is Lightning's way to ignore SLURM.
        ignored = name == "LightningEnvironment" and compat.sees_slurm(strategy)
        found = detect(os.environ, slurm=not ignored)
    if found and name == "MPIEnvironment" and found.launcher != "torchrun":
        found = found._replace(size=environment.world_size())
        if "MASTER_ADDR" not in os.environ:
            found = found._replace(hosts=(environment.main_address, *found.hosts), port=environment.main_port)
    if found or not environment.creates_processes_externally or name == "SLURMEnvironment":
        return found
    # Some environments count by the Trainer's `devices` and `num_nodes`, and the others ignore these calls.
    node, local_rank = environment.node_rank(), environment.local_rank()
    environment.set_global_rank(node * strategy.num_processes + local_rank)
    environment.set_world_size(strategy.num_nodes * strategy.num_processes)
    size, hosts = environment.world_size(), (environment.main_address,)
    nodes = strategy.num_nodes if name == "LightningEnvironment" else None
    return Outside(name, environment.global_rank(), size, local_rank, None, node, nodes, hosts, environment.main_port)


class Launcher:
    is_interactive_compatible = True

    def __init__(self, strategy: "Hooks") -> None:
        self._strategy = strategy
        self._named = list(strategy.parallel_devices or [])
        self._outside = None if start.has_job() else outside_of(strategy)
        self._nodes_asked = strategy.num_nodes
        self._save: Callable[[], None] | None = None
        self._world: World | None = None
        strategy.role = start.role_for([device.type for device in self._named], self._outside)
        strategy.set_world_ranks()

    def launch(self, function: Callable[..., Any], *args: Any, trainer: compat.Trainer, **kwargs: Any) -> Any:
        """Run ``function`` on every rank. If it raises on one, it raises on all or the job ends."""
        strategy = self._strategy
        strategy.settings.check_world(start.starting_size(strategy.role))
        with self._ranks() as job:
            try:
                return self._run(partial(function, *args, **kwargs), trainer, job)
            except BaseException as error:
                if job is None or (raised := self._fail(error, job.watch)) is error:
                    raise
                raise raised from None
            finally:
                self._save = self._world = None
                strategy.watch = job.watch if job else None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned loader worker may be sent the Trainer in the middle of a run.
        return vars(self) | {"_save": None, "_world": None}

    def _fail(self, error: BaseException, watch: Watch) -> BaseException:
        """Save what this rank holds if the job is over, and return what it should raise."""

        def save() -> None:
            if self._save:
                with watch.saving(error):
                    self._save()

        # First, since telling the others blocks for good if rank 0 is frozen.
        if is_echo(error):
            save()
        raised = watch.fail(error)
        if self._world and not watch.failed:
            self._world.abandon()
        is_own = isinstance(error, Exception) and not is_echo(error)
        # A rank ends those that it has started, and so cannot leave the checkpoint to them.
        if is_own and (isinstance(error, MemoryError) or (watch.failed and self._strategy.local_rank == 0)):
            save()
        return raised

    def _run(self, function: Callable[[], Any], trainer: compat.Trainer, job: Job | None) -> Any:
        strategy = self._strategy
        settings = strategy.settings
        places, extra_cpus, remarks = self._take_places(job, trainer)
        backend = choose_backend(settings.process_group_backend, places)
        assert strategy.accelerator is not None
        strategy.accelerator.setup_device(strategy.root_device)
        if job:
            with job.watch.cords.noting():
                job.connect(backend, settings.timeout)
        elif not dist.is_initialized():
            # Code written for "ddp" calls torch.distributed on one device too.
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        seats = job.seats if job else [0]
        lineup = Lineup(tuple(map(Member, seats, seats, places)), strategy.global_rank)
        membership = Membership(lineup, job.starting_size if job else 1, job.watch.cords if job else None)
        if job and job.local and devices_are_chosen(trainer) and settings.shares is None:
            membership = Siblings(lineup, job)
        if job:
            membership.address, membership.extra_cpus = job.address, extra_cpus
        run = Run(trainer, settings, backend, membership, job.watch.expect_termination if job else _ignore)
        self._world = run.world
        for remark in remarks:
            run.display.say(remark)
        if not job:
            return conduct(trainer, run, function)
        began, job.watch.step_seconds = time.time(), lambda: duration(run.laps) if run.laps else 0.0
        try:
            result = conduct(trainer, run, function, job.watch)
        except Exception:
            if run.recovery.has_trained:
                self._save = partial(rescue.save_alone, trainer, began, run.recovery.is_applying)
            raise
        finally:
            job.watch.step_seconds = lambda: 0.0
        job.watch.end()
        return result

    @contextmanager
    def _ranks(self) -> Iterator[Job | None]:
        if not self._outside and not start.is_rank():
            if self._nodes_asked > 1:
                raise ValueError(
                    f"num_nodes is {self._nodes_asked}, but no launcher started this process. Use `hetero launch`, "
                    "torchrun, srun or mpirun, or pass HeteroStrategy(cluster=RayCluster(...))."
                )
            # What cannot join this machine's ranks is refused before any is started.
            sites = [Site(0, "", "", slot) for slot in range(len(self._named))]
            places = seating.seat(sites, [self._offer()] * len(sites))
            choose_backend(self._strategy.settings.process_group_backend, places)
        job = start.current_job([device.type for device in self._named], self._outside)
        lone = job is None and not dist.is_initialized()
        try:
            yield job
        finally:
            if lone and dist.is_initialized():
                dist.destroy_process_group()

    def _take_places(self, job: Job | None, trainer: compat.Trainer) -> tuple[list[Place], int, list[str]]:
        """Meet the other ranks. Returns their places, how many CPUs we added, and what to say of unused devices."""
        strategy = self._strategy
        adds_cpu = job is not None and job.is_self_started and choice.adds_cpu(compat.devices_flag(trainer))
        sites, offers = [Site(0, platform.node(), "", 0)], [self._offer()._replace(adds_cpu=adds_cpu)]
        if job:
            offers = [seating.Offer(*each) for each in job.meet(offers[0], strategy.settings.timeout)]
            sites, strategy.role = job.sites, job.role
        places = seating.seat(sites, offers)
        node = places[strategy.global_rank].node
        strategy.parallel_devices = [torch.device(place.device) for place in places if place.node == node]
        strategy.num_nodes = len({place.node for place in places})
        strategy.set_world_ranks()
        extra_cpus = len({site.node for site, offer in zip(sites, offers, strict=True) if offer.adds_cpu})
        remarks = self._unused(job, seating.idle_gpus(sites, offers))
        if devices_are_chosen(trainer):
            remarks += [f"not using {device}: {reason}." for device, reason in choice.unusable().items()]
        return places, extra_cpus, remarks

    def _unused(self, job: Job | None, idle_gpus: list[str]) -> list[str]:
        retired = [str(each) for seat, each in enumerate(self._named) if job and job.local and seat not in job.seats]
        if retired:
            return [f"not using {', '.join(retired)}, which an earlier fit has retired."]
        if idle_gpus:
            return [f"not using {', '.join(idle_gpus)}. Have the launcher start a process for each GPU."]
        if isinstance(self._strategy.accelerator, AnyDevice) or (job and not job.local):
            return []
        unused = ", ".join(str(device) for device in choice.present() if device not in self._named)
        remark = f"not using {unused}. Trainer(accelerator='hetero', devices='auto') uses every device here."
        return [remark] if unused else []

    def _offer(self) -> seating.Offer:
        takes_cpu = isinstance(self._strategy.accelerator, AnyDevice) or self._named[0].type == "cpu"
        named = list(map(str, self._named))
        return seating.Offer(platform.system(), nccl.release(), trusted_networks(), named, takes_cpu)


def conduct(trainer: compat.Trainer, run: Run, function: Callable[[], Any], watch: Watch | None = None) -> Any:
    """Carry out one call of the Trainer on this rank."""
    strategy, advice = trainer.strategy, None
    _keep_garbage_in_forks()
    strategy.run, run.loading.costs = run, strategy.fit_state["costs"] if strategy.fit_state else None
    try:
        with staying_awake(), run.active():
            try:
                return function()
            except SystemExit as error:
                if run.reports.terminated_by is None:
                    raise
                # Lightning's own exception would exit with 0.
                error.code = _TERMINATED
                if watch:
                    watch.note_step_ended()
                has_trained = run.training and trainer.global_step and not trainer.sanity_checking
                advice = f" {run.recovery.save_and_end()}" if has_trained else ""
                raise
            except (Exception, Regrouped) as error:
                # An error of the user's own leaves everything as it is, for a debugger.
                if is_echo(error) or isinstance(error, Regrouped | MemoryError):
                    run.recovery.give_up()
                raise
    except BaseException:
        strategy.finish_run(together=advice is not None)
        if advice is not None and strategy.is_global_zero:
            who = "the driver" if run.reports.was_halted else f"rank {run.reports.terminated_by}"
            print(f"hetero: {who} received SIGTERM; all ranks are stopping.{advice}", file=sys.stderr)
        raise
    finally:
        strategy.run = None


def is_termination(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code == _TERMINATED


def devices_are_chosen(trainer: compat.Trainer) -> bool:
    """Whether they are our choice, and not the user's or Lightning's."""
    return isinstance(compat.devices_flag(trainer), choice.Chosen)


@cache
def _keep_garbage_in_forks() -> None:
    """A forked loader worker crashes if it collects an earlier run: groups and reduced gradients need their threads.

    Other hooks run in the child before ours, so collection is off from before the fork.
    """
    forking = threading.local()

    def pause() -> None:
        forking.was_enabled = gc.isenabled()
        gc.disable()

    def resume() -> None:
        if forking.was_enabled:
            gc.enable()

    os.register_at_fork(before=pause, after_in_child=gc.freeze)
    os.register_at_fork(after_in_child=resume, after_in_parent=resume)


def _ignore() -> None:
    pass
