"""Ending every wait on a group, from another thread.

Gloo and the store have no call for that, and would wait out their timeouts for a machine that has left the
network. All of them give up when their connections end.
"""

import os
import socket
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from lightning_hetero.comm import nccl
from lightning_hetero.comm.bridge.handshake import stop_meeting


class GroupAborter:
    """The connections of this process's groups."""

    def __init__(self) -> None:
        self.are_cut = False
        self._noted: set[tuple[int, int]] = set()
        self._others: set[tuple[int, int]] | None = None
        self._lock = threading.Lock()

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Connections that are made in here belong to the groups."""
        with self._lock:
            self._others, self.are_cut = _sockets(), False
        try:
            yield
        finally:
            with self._lock:
                self._noted, self._others = self._present(), None

    def cut(self) -> None:
        """Any thread may call it, any number of times."""
        with self._lock:
            self.are_cut = True
            stop_meeting()
            for descriptor, inode in self._present():
                with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as end:
                    if os.fstat(end.fileno()).st_ino == inode and end.family != socket.AF_UNIX:
                        end.getpeername()  # Not a listener, whose library would abort the process.
                        end.shutdown(socket.SHUT_RDWR)
            # Last, since its kernels then end with garbage, which this rank must be unable to vouch for.
            nccl.abort_all()

    def destroy(self) -> None:
        """Close all groups, whatever state they are in."""
        self.cut()
        with self._lock:
            if dist.is_initialized():
                dist.destroy_process_group()
            # torch names groups by this count, which a group that failed to form has raised on only some ranks.
            dist.distributed_c10d._world.group_count = 0
            self._noted = set()

    def _present(self) -> set[tuple[int, int]]:
        now = _sockets()
        return now & self._noted | (set() if self._others is None else now - self._others)


def _sockets() -> set[tuple[int, int]]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found
