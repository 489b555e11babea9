"""Ending every wait on a group, from another thread."""

import json
import os
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from weakref import WeakSet

import torch.distributed as dist

from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.comm import nccl
from lightning_hetero.comm.bridge import handshake
from lightning_hetero.comm.loopback import Loopback

_ABORT_AGAIN = 0.2  # Seconds.

Socket = tuple[int, int]
"""A socket's descriptor, and its inode, which tells it from a later one with that descriptor."""


class GroupAborter:
    """Aborts this process's groups, which would otherwise wait out their timeouts for a rank that is lost."""

    def __init__(self) -> None:
        self.aborted: Future[None] = Future()
        """Done from `abort` until `destroy`."""
        self.is_connecting = False
        """Whether a Gloo group is being made."""
        self.loopbacks: WeakSet[Loopback] = WeakSet()
        self._gloo: dict[Socket, str] = {}
        """The name of the group that each connection belongs to."""
        self._lock = threading.RLock()

    def track_gloo(self, make: Callable[[], dist.ProcessGroup | None]) -> dist.ProcessGroup | None:
        """Return the Gloo group that ``make`` makes, or ``None`` on a rank outside it. Blocks for the group's ranks.

        Gloo has no abort, but gives up when its connections end. They are the new ones whose other end is a rank's.
        """
        before, self.is_connecting = _sockets(), True
        try:
            group = make()
        finally:
            self.is_connecting = False
        if group is None:
            return None
        (store := group.get_group_store()).set_timeout(timedelta(seconds=timeouts().gloo_connect))
        if group.size() == 1:
            return group
        now, peers, ends = _sockets(), {}, []
        for each in now - before:
            with suppress(OSError), socket.socket(fileno=os.dup(each[0])) as end:
                if end.family != socket.AF_UNIX:
                    peers[each] = str(end.getpeername()[:2])
                    ends.append(str(end.getsockname()[:2]))
        store.set(f"hetero/ends/{group.rank()}", json.dumps(ends))
        everyone = store.multi_get([f"hetero/ends/{rank}" for rank in range(group.size())])
        theirs = {end for each in everyone for end in json.loads(each)}
        with self._lock:
            self._gloo = {each: name for each, name in self._gloo.items() if each in now}
            self._gloo |= {each: group.group_name for each, peer in peers.items() if peer in theirs}
        return group

    def abort(self) -> None:
        """Make every wait fail, now and later. Any thread may call it, any number of times."""
        with self._lock:
            if not self.aborted.done():
                self.aborted.set_result(None)
            handshake.abort_all()
            for loopback in list(self.loopbacks):
                loopback.abort()
            _shut_down(self._gloo)
            # Last, since its kernels then end with garbage, which this rank must be unable to vouch for.
            nccl.abort(list(dist.distributed_c10d._world.pg_map))

    def abort_while(self, is_broken: Callable[[], bool]) -> None:
        """Have a thread abort the groups until ``is_broken`` is false, since the main thread may still be making more.

        Make it false before calling `destroy`.
        """

        def abort_once() -> bool:
            with self._lock:
                if is_needed := is_broken():
                    self.abort()
                return is_needed

        def keep_aborting() -> None:
            while abort_once():
                time.sleep(_ABORT_AGAIN)

        if is_broken():
            threading.Thread(target=keep_aborting, name="hetero-abort", daemon=True).start()

    def abort_only(self, groups: Sequence[dist.ProcessGroup]) -> None:
        """End the collectives of ``groups``, so that destroying them does not block. Other groups stay usable."""
        names = {each.group_name for each in groups}
        with self._lock:
            _shut_down(each for each, name in self._gloo.items() if name in names)
            nccl.abort(groups)

    def destroy(self) -> None:
        """Close all groups, whatever state they are in, so that new ones can be made."""
        self.abort()
        with self._lock:
            if dist.is_initialized():
                dist.destroy_process_group()
            # torch names groups by this count, which a group that failed to form has raised on only some ranks.
            dist.distributed_c10d._world.group_count = 0
            self._gloo, self.aborted = {}, Future()


def _shut_down(connections: Iterable[Socket]) -> None:
    for descriptor, inode in _sockets().intersection(connections):
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as end:
            if os.fstat(end.fileno()).st_ino == inode:
                end.shutdown(socket.SHUT_RDWR)


def _sockets() -> set[Socket]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found
