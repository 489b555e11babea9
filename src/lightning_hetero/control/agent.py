"""The agent: it starts and watches one machine's processes, and carries their frames to the coordinator.

It is a process of its own, so its heartbeats go on while a rank holds the GIL. The kernel tells it whether a rank has
ended or is frozen, so a rank that is only busy is never taken for lost.
"""

import asyncio
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil

from lightning_hetero.base.timeouts import Timeouts
from lightning_hetero.control.child import Child
from lightning_hetero.control.connection import FrameConnection
from lightning_hetero.control.wire import Frame

_FROZEN = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_ENDED = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
_NOT_STARTED = 127  # The exit code that a shell gives.
_REAPING = 0.01  # Seconds from the end of a process's connection until its exit code can be read.


class Agent:
    """Serves an *owner*, which is the rank or the driver that started it, and the children that it starts.

    On Ray it has no owner, and starts what the driver asks for through the coordinator.

    Args:
        send: Sends a frame to the coordinator.
        for_driver: Whether the coordinator may start and signal processes here.
        keeps_orphans: Whether workers outlive the coordinator, so that the owner can have them save a checkpoint.
    """

    def __init__(
        self, send: Callable[[Frame], None], timeouts: Timeouts, for_driver: bool, keeps_orphans: bool = False
    ) -> None:
        self.owner_has_gone = False
        self.relay: tuple[str, int, str] | None = None
        """The address and the port at which this machine reaches the coordinator, and that port's key."""
        self._send, self._timeouts, self._for_driver, self._keeps_orphans = send, timeouts, for_driver, keeps_orphans
        self._prints_output = False
        self._owner = -1
        self._connections: dict[int, FrameConnection] = {}
        self._processes: dict[int, psutil.Process] = {}
        self._children: dict[int, Child] = {}
        self._dying: list[Child] = []
        """The children that have been killed. Freeing their memory may take seconds, and a stuck driver for ever."""
        self._exit_codes: dict[int, int] = {}
        """Of the script's ranks that have ended by themselves, by starting rank."""
        self._rank_of_client: dict[int, int] = {}
        self._exit_requests: list[Frame] = []
        self._silence = self._since_heartbeat = 0.0
        self._closed: Frame | None = None
        self._tasks: set[asyncio.Task[object]] = set()

    @property
    def has_children(self) -> bool:
        return bool(self._children or self._dying)

    def adopt_owner(self, client: int, connection: socket.socket, pid: int | None) -> None:
        """Serve the owner on this ``connection``. Its ``pid`` is ``None`` if it is on another machine."""
        self._owner = client
        self._attach(client, connection, pid)
        self._send(Frame("attach", sender=client))

    def reset_silence(self) -> None:
        self._silence = 0.0

    def receive(self, frame: Frame) -> None:
        """Handle a frame from the coordinator."""
        for client in frame.to:
            if frame.op == "ping":
                # A worker that is only busy could not answer for itself.
                if client in self._children and self._status(client) not in (*_FROZEN, *_ENDED):
                    self._send(Frame("pong", sender=client, to=[frame.sender]))
            elif client in self._connections:
                self._connections[client].send(frame)
        if frame.to:
            return
        if frame.op == "kill" and frame.sender in self._children:
            self._remove(frame.sender)
        elif frame.op == "kill" and frame.sender in self._processes:
            with suppress(psutil.NoSuchProcess):
                self._processes[frame.sender].kill()
        elif frame.op == "start" and self._for_driver:
            self._start(frame)
        elif frame.op == "signal" and self._for_driver:
            self._signal(frame.fields["number"])

    def coordinator_closed(self, why: str = "") -> None:
        """Tell the clients that the coordinator has gone. A driver's workers cannot train without it."""
        if self._closed is None:
            self._closed = Frame("closed", {"why": why})
            if not self._keeps_orphans:
                self.kill_workers()
            self._tell_all(self._closed)

    def kill_workers(self) -> None:
        for client in [client for client, child in self._children.items() if child.is_worker]:
            self._remove(client)

    def tick(self, seconds: float) -> None:
        """Count time, in ticks as the coordinator does, and look at the processes."""
        self._silence += seconds
        self._since_heartbeat += seconds
        self._reap()
        if self._since_heartbeat < self._timeouts.heartbeat:
            return
        self._since_heartbeat = 0.0
        frozen = [client for client in self._processes if self._status(client) in _FROZEN]
        for client in list(self._children):
            self._forward_output(client)
            if self.owner_has_gone and client in frozen:
                self._children[client].kill()
        self._send(Frame("heartbeat", {"frozen": frozen}))
        if self._silence > self._timeouts.silence and not self._closed:
            self._tell_all(Frame("unreachable"))

    def _on_frame(self, client: int, frame: Frame) -> None:
        """Handle a frame about this machine's processes, which works without a coordinator. Forward any other."""
        frame = frame._replace(sender=client)
        if frame.op == "start_rank":
            self._rank_of_client[frame.fields["client"]] = frame.fields["rank"]
            self._send(Frame("attach", {"rank": frame.fields["rank"], "parent": client}, sender=frame.fields["client"]))
            self._start(frame)
        elif frame.op in ("wait_for_ranks", "kill_ranks"):
            for child in self._children.values() if frame.op == "kill_ranks" else ():
                child.kill()
            self._exit_requests.append(frame)
            self._reap()
        elif frame.op == "signal_workers":
            self._signal(frame.fields["number"])
        elif frame.op == "orphaned":
            self._prints_output = True
            self.receive(frame._replace(to=list(self._children)))
        elif frame.op == "find_relay":
            self.receive(frame.reply(self.relay))
        else:
            # What a worker has printed before a message arrives no later than it.
            self._forward_output(client)
            self._send(frame)

    def _signal(self, number: int) -> None:
        for child in self._children.values():
            child.process.send_signal(number)

    def _start(self, frame: Frame) -> None:
        client = frame.fields["client"]
        try:
            child = self._children[client] = Child(frame.fields)
        except OSError as error:
            message = f"hetero: a process could not be started on {socket.gethostname()}: {error}\n"
            if self._for_driver:
                self._send(Frame("output", {"stream": "stderr"}, message.encode(), sender=client))
            else:
                sys.stderr.write(message)
            self._report_exit(client, _NOT_STARTED)
            return
        self._attach(client, child.socket, child.process.pid)
        if self._closed:
            self._connections[client].send(self._closed)

    def _attach(self, client: int, end: socket.socket, pid: int | None) -> None:
        loop = asyncio.get_running_loop()
        connection = FrameConnection(partial(self._on_frame, client), partial(loop.call_later, _REAPING, self._reap))
        self._connections[client] = connection
        if pid is not None:
            with suppress(psutil.NoSuchProcess):
                self._processes[client] = psutil.Process(pid)
        self._tasks.add(task := loop.create_task(loop.connect_accepted_socket(lambda: connection, end)))
        task.add_done_callback(self._tasks.discard)

    def _reap(self) -> None:
        """Report the processes that have ended. What they forked may keep their connections open."""
        for client, child in list(self._children.items()):
            if (code := child.process.poll()) is not None:
                self._forward_output(client)
                self._remove(client)
                if client in self._rank_of_client and not child.was_killed:
                    self._exit_codes[self._rank_of_client[client]] = code
                self._report_exit(client, None if child.was_killed else code)
        self._dying = [child for child in self._dying if not child.clean_up()]
        owner = self._connections.get(self._owner)
        if owner and (owner.is_closed or self._status(self._owner) in _ENDED):
            self.owner_has_gone = True
            self._detach(self._owner)
            self._report_exit(self._owner, None)
        while self._exit_requests and not self._children:
            self.receive(self._exit_requests.pop().reply(sorted(self._exit_codes.items())))

    def _report_exit(self, client: int, code: int | None) -> None:
        """Report it after the frames that the process sent last, which may still be unread."""
        asyncio.get_running_loop().call_later(_REAPING, self._send, Frame("exited", {"code": code}, sender=client))

    def _remove(self, client: int) -> None:
        self._dying.append(child := self._children.pop(client))
        child.kill()
        self._detach(client)

    def _detach(self, client: int) -> None:
        self._processes.pop(client, None)
        asyncio.get_running_loop().call_later(_REAPING, self._connections.pop(client).close)

    def _status(self, client: int) -> str | None:
        try:
            return self._processes[client].status() if client in self._processes else None
        except psutil.NoSuchProcess:
            return psutil.STATUS_DEAD

    def _forward_output(self, client: int) -> None:
        for stream, text in self._children[client].take_output().items() if client in self._children else ():
            if self._prints_output:
                print(text.decode(errors="replace"), end="", file=getattr(sys, stream), flush=True)
            else:
                self._send(Frame("output", {"stream": stream}, text, sender=client))

    def _tell_all(self, frame: Frame) -> None:
        for connection in self._connections.values():
            connection.send(frame)
