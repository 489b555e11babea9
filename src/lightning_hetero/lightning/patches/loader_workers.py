"""This patch keeps DataLoader workers alive when the whole job gets SIGTERM, so that the current step can finish."""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from torch.utils.data import _utils
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lightning_hetero.data.loaders import copy_with
from lightning_hetero.lightning.patches.wrapping import wrapped

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def shield_loader_workers() -> AbstractContextManager[None]:
    """Make loader workers ignore SIGTERM and SIGHUP, which reach every process. torch raises once a worker dies."""
    return wrapped(_MultiProcessingDataLoaderIter, "__init__", _start)


def _start(start: Callable[[Any, Any], None], iterator: Any, loader: Any) -> None:
    # A new process inherits the mask, which covers the time until it has its own handler.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        start(iterator, copy_with(loader, worker_init_fn=partial(_init_worker, loader.worker_init_fn)))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    for worker in iterator._workers:
        # torch and multiprocessing stop a stuck worker with `terminate`, whose SIGTERM the worker would ignore.
        worker._popen.terminate = partial(_kill, id(iterator), worker._popen.kill)


def _init_worker(user_init_fn: Callable[[int], None] | None, worker: int) -> None:
    # Unlike an ignored or a blocked signal, a handler is not inherited by the programs that a dataset starts.
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGTERM:
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    if user_init_fn is not None:
        user_init_fn(worker)


def _kill(iterator: int, kill: Callable[[], None]) -> None:
    """Kill a loader worker, after unregistering the iterator's workers so that torch does not raise at its death."""
    with suppress(ValueError):
        _utils.signal_handling._remove_worker_pids(iterator)
    kill()
