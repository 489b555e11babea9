"""Lightning's launcher hook: every call of fit, validate, test or predict passes through here."""

import gc
import os
import platform
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from lightning_hetero import compat
from lightning_hetero.comm.backends import Place, choose_backend, own_place
from lightning_hetero.launch.job import Job, Outside, current_job
from lightning_hetero.run import Run

if TYPE_CHECKING:
    from lightning_hetero.strategy import Hooks


class Launcher:
    def __init__(self, strategy: "Hooks") -> None:
        self._strategy = strategy

    @property
    def is_interactive_compatible(self) -> bool:
        return self._strategy.world_size == 1

    def launch(self, function: Callable[..., Any], *args: Any, trainer: compat.Trainer, **kwargs: Any) -> Any:
        """Run ``function`` on every rank. If it raises on one, it raises on all or the job ends."""
        strategy = self._strategy
        strategy.settings.check_world(strategy.world_size)
        _keep_garbage_in_forks()
        with self._ranks() as job:
            try:
                return self._run(partial(function, *args, **kwargs), trainer, job)
            except BaseException as error:
                if job is None or (raised := job.watch.fail(error)) is error:
                    raise
                raise raised from None
            finally:
                strategy.watch = job.watch if job else None

    def _run(self, function: Callable[[], Any], trainer: compat.Trainer, job: Job | None) -> Any:
        strategy = self._strategy
        settings, places = strategy.settings, [self._places()[strategy.local_rank]]
        if job:
            places = job.meet(places[0], settings.timeout)
        backend = choose_backend(settings.process_group_backend, places)
        if job:
            job.connect(backend, strategy.root_device, settings.timeout)
        costs = strategy.fit_state["costs"] if strategy.fit_state else None
        on_sigterm = job.watch.expect_termination if job else _ignore
        run = strategy.run = Run(trainer, settings, backend, places, costs, on_sigterm)
        try:
            with run.active():
                result = function()
        except BaseException as error:
            terminated = isinstance(error, SystemExit) and run.reports.terminated_by is not None
            strategy.finish_run(together=terminated)
            if isinstance(error, SystemExit) and terminated:
                # Lightning's own exception would exit with 0.
                error.code = 128 + signal.SIGTERM
                if strategy.is_global_zero:
                    print(
                        f"hetero: rank {run.reports.terminated_by} received SIGTERM; all ranks are stopping.",
                        file=sys.stderr,
                    )
            raise
        finally:
            strategy.run = None
        if job:
            job.watch.end()
        return result

    @contextmanager
    def _ranks(self) -> Iterator[Job | None]:
        strategy = self._strategy
        environment = strategy.cluster_environment
        # What cannot join this machine's ranks is refused before any is started.
        backend = choose_backend(strategy.settings.process_group_backend, self._places())
        assert environment is not None
        assert strategy.accelerator is not None
        environment.validate_settings(num_devices=strategy.num_processes, num_nodes=strategy.num_nodes)
        outside = None
        if environment.creates_processes_externally and strategy.world_size > 1:
            outside = Outside(
                environment.main_address, environment.main_port, environment.global_rank(), strategy.num_nodes == 1
            )
        elif strategy.num_nodes > 1:
            raise ValueError("strategy='hetero' starts ranks on this machine only. For num_nodes > 1, use torchrun.")
        job = current_job(strategy.world_size, [device.type for device in strategy.parallel_devices or []], outside)
        strategy.set_world_ranks()
        strategy.accelerator.setup_device(strategy.root_device)
        # Code written for "ddp" calls torch.distributed on one device too.
        lone = job is None and not dist.is_initialized()
        if lone:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield job
        finally:
            if lone and dist.is_initialized():
                dist.destroy_process_group()

    def _places(self) -> list[Place]:
        """Those of this machine's ranks."""
        strategy = self._strategy
        return [own_place(strategy.node_rank, platform.system(), each) for each in strategy.parallel_devices or []]


@cache
def _keep_garbage_in_forks() -> None:
    """A forked loader worker crashes if it collects an earlier run: groups and reduced gradients need their threads."""
    os.register_at_fork(after_in_child=gc.freeze)


def _ignore() -> None:
    pass
