"""Keeping a loader's workers alive through a SIGTERM to the whole job, so that the step in hand can end."""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from torch.utils.data import _utils
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from lightning_hetero.data.loaders import altered
from lightning_hetero.lightning.patches.wrapping import wrapped


def shield_loader_workers() -> AbstractContextManager[None]:
    """Schedulers and service managers signal every process, and torch raises as soon as a worker has died."""
    return wrapped(_MultiProcessingDataLoaderIter, "__init__", _start)


def _start(start: Callable[[Any, Any], None], iterator: Any, loader: Any) -> None:
    # A new process inherits the mask, which covers the time until it has its own handler.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        start(iterator, altered(loader, worker_init_fn=partial(_init_worker, loader.worker_init_fn)))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    for worker in iterator._workers:
        # It is how torch and multiprocessing end a worker that has not ended by itself.
        worker._popen.terminate = partial(_kill, id(iterator), worker._popen.kill)


def _init_worker(users: Callable[[int], None] | None, worker: int) -> None:
    # Unlike an ignored or a blocked signal, a handler does not pass to the programs that a dataset starts.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    if users is not None:
        users(worker)


def _kill(iterator: int, kill: Callable[[], None]) -> None:
    with suppress(ValueError):
        _utils.signal_handling._remove_worker_pids(iterator)
    kill()
