"""Noticing that another machine's process has gone, where no collective would: none runs, or the store is stuck."""

import json
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch.distributed as dist

from lightning_hetero.launch import network

_TICK = 0.5
_SILENCE = 15.0


class Pulse:
    """Keeps a port open for as long as this process lives.

    The kernel answers there even while Python is held up, which a heartbeat from a thread would not survive.

    Args:
        address: Where this rank reached the store.
        on_silence: Called from another thread, if `beat` is not for many seconds.
    """

    def __init__(self, store: dist.Store, rank: int, address: str, on_silence: Callable[[], None]) -> None:
        self._store, self._ticks, self._stop = dist.PrefixStore("pulse", store), 0, threading.Event()
        self._resources = ExitStack()
        port = self._resources.enter_context(network.answering(""))
        self._store.set(str(rank), json.dumps([network.candidates(address)[0], port, ""]))
        threading.Thread(target=self._count, args=[on_silence], name="hetero-pulse", daemon=True).start()

    def beat(self) -> None:
        """Note that the store has answered."""
        self._ticks = 0

    def close(self) -> None:
        self._stop.set()
        self._resources.close()

    def _count(self, on_silence: Callable[[], None]) -> None:
        # In ticks and not by the clock, which would also count the time for which this process was suspended.
        while not self._stop.wait(_TICK):
            self._ticks += 1
            if self._ticks * _TICK > _SILENCE:
                on_silence()


def gone(store: dist.Store, ranks: Sequence[int]) -> list[int]:
    """Those of ``ranks`` that had a `Pulse`, and whose process or machine is no longer there."""
    known = [rank for rank in ranks if store.check([f"pulse/{rank}"])]
    faults = network.knock_all([tuple(json.loads(store.get(f"pulse/{rank}"))) for rank in known])
    return [
        rank for rank, fault in zip(known, faults, strict=True) if fault in ("Connection refused", "No route to host")
    ]
