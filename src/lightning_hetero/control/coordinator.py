"""The coordinator: it knows every agent and client, routes their frames, and notices who is lost.

It does no input or output and reads no clock. `server` gives it frames and ticks.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_hetero.base.timeouts import Timeouts
from lightning_hetero.control.job_monitor import JobMonitor
from lightning_hetero.control.node_registry import NodeRegistry
from lightning_hetero.control.processes import describe_exit
from lightning_hetero.control.quorum_manager import QuorumManager
from lightning_hetero.control.shared_nodes import SharedNodes
from lightning_hetero.control.store import KeyValueStore
from lightning_hetero.control.wire import BULK, Frame

_MISSED_HEARTBEATS = 6  # After these, a node that waits for the others does not count.
_REMEMBERED_AGENTS = 1024
# Whoever sends these starts or ends processes on other machines.
_FOR_HOST_ONLY = ("start", "signal", "dismiss", "begin_call", "end_call", "share")


@dataclass
class _AgentState:
    send: Callable[[Frame], None] | None = None
    hang_up: Callable[[], None] = lambda: None
    backlog: list[Frame] = field(default_factory=list)
    """The frames for an agent that has yet to connect."""
    silence: float = 0.0
    frozen: dict[int, float] = field(default_factory=dict)
    """The seconds for which each of its frozen clients has been so."""


class Coordinator:
    """Hands each frame to the ``on_`` method of its name, here or in one of the services.

    Args:
        host: The client whose agent runs this coordinator: rank 0 or the driver.
    """

    def __init__(self, host: int, timeouts: Timeouts) -> None:
        self._host, self._timeouts = host, timeouts
        self._agents: defaultdict[int, _AgentState] = defaultdict(_AgentState)
        self._departed = deque[int](maxlen=_REMEMBERED_AGENTS)
        """The latest agents to disconnect. The driver may ask one for a worker before it hears of that."""
        self._clients: dict[int, int] = {}
        """The agent of each."""
        self._workers: set[int] = set()
        """The clients that the driver has had started."""
        store, self.job = KeyValueStore(self._deliver), JobMonitor(self._deliver, self._dismiss_rank)
        self._nodes = NodeRegistry(self._deliver, host, self._is_alive)
        self._quorum = QuorumManager(self._deliver, host, self._kill, store.clear)
        self._shared = SharedNodes(self._deliver, host)
        self._handlers: dict[str, Callable[[Frame], None]] = {
            name.removeprefix("on_"): getattr(service, name)
            for service in (self, store, self.job, self._nodes, self._quorum, self._shared)
            for name in vars(type(service))
            if name.startswith("on_")
        }

    def connect(self, agent: int, send: Callable[[Frame], None], hang_up: Callable[[], None] = lambda: None) -> None:
        state = self._agents[agent]
        state.send, state.hang_up, state.silence = send, hang_up, 0.0
        while state.backlog:
            send(state.backlog.pop(0))

    def disconnect(self, agent: int) -> None:
        self._agents.pop(agent, None)
        self._departed.append(agent)
        self._shared.remove(agent)
        for client in self._clients_of(agent):
            self._note_exit(client, None)

    def reset_silence(self, agent: int) -> None:
        """Note that bytes have come. On a slow link, a heartbeat may be far behind them."""
        self._agents[agent].silence = 0.0

    def receive(self, agent: int, frame: Frame) -> None:
        if frame.op == "heartbeat":
            state = self._agents[agent]
            state.frozen = {client: state.frozen.get(client, 0.0) for client in frame.fields["frozen"]}
            self._send(agent, Frame("heartbeat"))
        elif frame.op == "attach":
            if self._clients.setdefault(frame.sender, agent) == agent and "rank" in frame.fields:
                self.job.add(frame.sender, frame.fields["rank"], frame.fields["parent"])
        elif self._clients.get(frame.sender) != agent:
            pass  # A worker that has been dropped may not know it yet.
        elif frame.to:
            self._relay(frame)
        elif frame.op not in _FOR_HOST_ONLY or frame.sender == self._host:
            self._handlers[frame.op](frame)

    def tick(self, seconds: float) -> None:
        """Count time. It is counted in ticks, since a clock would go on while the whole job is suspended."""
        is_running = bool(self._quorum.is_active or self.job.current_run)
        for agent, state in list(self._agents.items()):
            # Between runs a machine may sleep, and each run counts afresh.
            most = (
                float("inf") if is_running or agent in self._shared else _MISSED_HEARTBEATS * self._timeouts.heartbeat
            )
            state.silence = min(state.silence + seconds, most)
            state.frozen = {client: (so_far + seconds) * is_running for client, so_far in state.frozen.items()}
            if is_running:
                self._check(agent, state)
            if agent in self._shared and state.silence > self._timeouts.silence:
                # When it wakes, it joins again as a new node.
                self._shared.remove(agent)
                state.hang_up()
        self._nodes.tick(seconds)
        self._quorum.tick(seconds)

    def on_start(self, frame: Frame) -> None:
        """Have an ``agent`` start a worker as this ``client``."""
        client, agent = frame.fields["client"], frame.fields["agent"]
        self._clients[client] = agent
        self._workers.add(client)
        if agent in self._departed:
            self._note_exit(client, None)
        else:
            self._send(agent, frame)

    def on_signal(self, frame: Frame) -> None:
        """Send every worker the signal of this ``number``."""
        for agent in {self._clients[each] for each in self._workers}:
            self._send(agent, frame)

    def on_echo(self, frame: Frame) -> None:
        """Show the driver that the coordinator is there."""
        self._deliver(Frame("echo", to=[frame.sender]))

    def on_output(self, frame: Frame) -> None:
        """Pass what a worker has printed on to the driver."""
        self._deliver(frame._replace(to=[self._host]))

    def on_exited(self, frame: Frame) -> None:
        self._note_exit(frame.sender, frame.fields["code"])

    def _relay(self, frame: Frame) -> None:
        """Pass a frame between the driver and its workers, or from the driver to a node."""
        if (frame.sender == self._host and (self._workers or frame.to[0] in self._shared)) or (
            frame.sender in self._workers and frame.to == [self._host]
        ):
            self._deliver(frame)
            if len(frame.body) > BULK:
                self._quorum.idle_seconds = 0.0

    def _check(self, agent: int, state: _AgentState) -> None:
        limits = self._timeouts
        is_silent = state.silence > limits.silence
        for client in self._clients_of(agent) if is_silent else list(state.frozen):
            if client not in self._workers:
                if is_silent or state.frozen[client] > limits.silence:
                    self.job.unresponsive(client)
            elif is_silent:
                why = "its machine is frozen, or has left the network."
                self._quorum.lose(client, f"has not answered for {limits.silence:.0f} s: {why}")
            elif state.frozen[client] > limits.frozen_worker:
                self._quorum.lose(client, f"has been frozen for {limits.frozen_worker:.0f} s.")

    def _note_exit(self, client: int, code: int | None) -> None:
        if client in self._workers:
            what = "was lost: its machine's connection has ended." if code is None else describe_exit(code)
            self._quorum.lose(client, what, has_exited=code is not None and code >= 0)
        else:
            self._clients.pop(client, None)
            self._shared.remove(client)
            self.job.exited(client, code)
            if client == self._host:
                self._shared.end(is_abrupt=self._quorum.is_active)

    def _kill(self, worker: int) -> None:
        self._workers.discard(worker)
        if (agent := self._clients.pop(worker, -1)) in self._agents:
            self._send(agent, Frame("kill", sender=worker))

    def _dismiss_rank(self, client: int) -> None:
        """Ignore a script's rank from now on. Unless it is frozen, it ends by itself, and says why."""
        if (agent := self._clients.pop(client, -1)) in self._agents and client in self._agents[agent].frozen:
            self._send(agent, Frame("kill", sender=client))

    def _is_alive(self, client: int) -> bool:
        limit = _MISSED_HEARTBEATS * self._timeouts.heartbeat
        return client in self._clients and self._agents[self._clients[client]].silence < limit

    def _clients_of(self, agent: int) -> list[int]:
        return [client for client, its_agent in self._clients.items() if its_agent == agent]

    def _deliver(self, frame: Frame) -> None:
        """Send ``frame`` to its clients, once through each of their agents."""
        clients: defaultdict[int, list[int]] = defaultdict(list)
        for client in frame.to:
            if client in self._clients:
                clients[self._clients[client]].append(client)
        for agent, its_clients in clients.items():
            self._send(agent, frame._replace(to=its_clients))

    def _send(self, agent: int, frame: Frame) -> None:
        state = self._agents[agent]
        (state.send or state.backlog.append)(frame)
