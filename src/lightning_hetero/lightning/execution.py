"""This module runs one Trainer call, such as ``fit``, on a rank under any launcher."""

import gc
import os
import signal
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

from lightning_hetero.base.interrupts import deferred_interrupt
from lightning_hetero.base.log import logger
from lightning_hetero.comm.errors import Regrouped, is_secondary
from lightning_hetero.devices.power import staying_awake
from lightning_hetero.launchers.hangup import hangup_as_sigterm
from lightning_hetero.lightning.patches import Trainer
from lightning_hetero.lightning.run.dispatcher import HookDispatcher
from lightning_hetero.lightning.run.run import Run

TERMINATED = 128 + signal.SIGTERM


def execute(
    trainer: Trainer,
    run: Run,
    function: Callable[[], Any],
    on_sigterm: Callable[[], None] = lambda: None,
    on_stopped: Callable[[], None] = lambda: None,
) -> Any:
    """Call ``function`` with ``run`` active. All ranks call it together, and a SIGTERM stops them all.

    Args:
        on_sigterm: The signal handler calls this function.
        on_stopped: This function is called once the step has ended after that signal.
    """
    strategy, advice = trainer.strategy, None
    # Lightning does not requeue a SLURM job on a signal that has a handler.
    is_requeue_signal = getattr(strategy.cluster_environment, "requeue_signal", None) == signal.SIGHUP
    hangup = nullcontext() if is_requeue_signal else hangup_as_sigterm()
    keep_garbage_in_forks()
    strategy.run, run.loading.costs = run, strategy.fit_state["costs"] if strategy.fit_state else None
    try:
        with staying_awake(), hangup, run.active(HookDispatcher(trainer, run, on_sigterm)), run.sharing_errors():
            try:
                return function()
            except SystemExit as error:
                if run.reports.terminated_by is None:
                    raise
                # Lightning's own exception would exit with 0.
                error.code = TERMINATED
                on_stopped()
                has_trained = run.training and trainer.global_step and not trainer.sanity_checking
                advice = f" {run.recovery.save_final_checkpoint()}" if has_trained else ""
                strategy.finish_run(together=True)
                raise
            except (Exception, Regrouped) as error:
                # An error in the user's code is not rolled back, so that a debugger sees the state that caused it.
                if is_secondary(error) or isinstance(error, Regrouped | MemoryError):
                    run.recovery.roll_back_after_failure()
                raise
    except BaseException:
        # A wrapper such as `timeout` passes on the Ctrl-C that the terminal has already sent.
        with deferred_interrupt():
            strategy.finish_run(together=False)
        if advice is not None and strategy.is_global_zero:
            who = "the driver" if run.reports.driver_got_sigterm else f"rank {run.reports.terminated_by}"
            logger.warning(f"{who} received SIGTERM; all ranks are stopping.{advice}")
        raise
    finally:
        strategy.run = None


def is_termination(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code == TERMINATED


@cache
def keep_garbage_in_forks() -> None:
    """Keep forked loader workers from collecting the parent's garbage.

    Freeing an earlier run's process groups or reduced gradients crashes a fork, which lacks their threads. Other fork
    hooks run in the child before this one, so collection is disabled before the fork.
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
