"""An all-gather of byte strings of any length over Gloo, in one collective."""

import struct
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_hetero.base.errors import PeerTimeout
from lightning_hetero.base.serialization import as_tensor

_LENGTH = struct.Struct("<q")
_FIRST_WIDTH = 512
_MAX_WIDTH = 32 * 1024
_POLL = timedelta(seconds=0.5)


class GlooTransport:
    """Carries a `Channel`'s messages in one all-gather, which has a row of fixed width for each rank.

    What overflows a row is sent point to point, and later rows are wider. A second collective would not work: ranks
    may collect at different times, and the first would block until the last got there.
    """

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self._group, self._timeout = group, timeout
        self._width = _FIRST_WIDTH
        self._sends: list[dist.Work] = []

    def post(self, message: bytes) -> Callable[[], list[bytes]]:
        """Send ``message``. All ranks call the returned function, which blocks for theirs, before their next post."""
        rank, ranks = self._group.rank(), range(self._group.size())
        rows = torch.empty(len(ranks), self._width, dtype=torch.uint8, device="cpu")
        own = (_LENGTH.pack(len(message)) + message[: self._width - _LENGTH.size]).ljust(self._width, b"\0")
        work = dist.all_gather(list(rows), as_tensor(own), group=self._group, async_op=True)
        earlier_sends, self._sends = self._sends, []
        if overflow := message[self._width - _LENGTH.size :]:
            tensor = as_tensor(overflow)
            self._sends = [self._group.send([tensor], peer, 0) for peer in ranks if peer != rank]

        def collect() -> list[bytes]:
            self._wait(work)
            # Every rank has posted this exchange, so it has received what was sent for the previous one.
            for send in earlier_sends:
                send.wait()
            messages = [message if peer == rank else self._read(rows[peer], peer) for peer in ranks]
            self._widen_rows(max(map(len, messages)))
            return messages

        return collect

    def _wait(self, work: dist.Work) -> None:
        # Short waits let Python run signal handlers, so that Ctrl-C works while a peer is stuck.
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise PeerTimeout(f"waited more than {self._timeout} for the other ranks")
            with suppress(RuntimeError):
                work.wait(_POLL)
        work.wait()

    def _read(self, row: torch.Tensor, peer: int) -> bytes:
        """Return the message of ``peer``, and block for any part of it that overflowed its row."""
        data = row.numpy().tobytes()
        (length,) = _LENGTH.unpack_from(data)
        head = data[_LENGTH.size : _LENGTH.size + length]
        if len(head) == length:
            return head
        rest = torch.empty(length - len(head), dtype=torch.uint8, device="cpu")
        self._group.recv([rest], peer, 0).wait()
        return head + rest.numpy().tobytes()

    def _widen_rows(self, longest: int) -> None:
        if self._width < longest + _LENGTH.size <= _MAX_WIDTH:
            self._width = 1 << (longest + _LENGTH.size - 1).bit_length()
