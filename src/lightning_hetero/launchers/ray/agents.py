"""Starting the coordinator and the agents of a driver's run on Ray."""

import secrets
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control import network
from lightning_hetero.control.agent_process import AgentProcess, keys_for, new_number
from lightning_hetero.control.server import AgentSettings
from lightning_hetero.control.transport import SocketTransport, Transport
from lightning_hetero.launchers.ray import connection
from lightning_hetero.launchers.ray.actor import AgentActor
from lightning_hetero.launchers.ray.inventory import Deadline

_BY_VALUE = ("control", "base.timeouts", "launchers.ray.actor")
_FAULTS = (RayError, ConnectionError, ValueError)


class RayAgents:
    """Starts the coordinator as it is made, and has ``cleanup`` end everything. Any thread may call it.

    The coordinator is on the driver's machine. If that is outside the cluster it is on the head, and the driver
    reaches it through Ray, so that no port but Ray's need be open to the driver.
    """

    def __init__(self, runtime_env: dict[str, Any] | None, deadline: Deadline, cleanup: ExitStack) -> None:
        for name in _BY_VALUE:
            ray.cloudpickle.register_pickle_by_value(import_module(f"lightning_hetero.{name}"))
        self._class: Any = ray.remote(AgentActor)
        self._runtime_env, self._connection = runtime_env, connection.identity()
        self._keys = keys_for(secrets.token_bytes(32))
        self._actors: dict[str, tuple[int, Any]] = {}
        """Each node's agent, as its number and its actor. The coordinator's actor is under ""."""
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self.transport: Transport
        if connection.is_client():
            (head,) = (each for each in ray.nodes() if each["Alive"] and "node:__internal_head__" in each["Resources"])
            number, actor = self._actors[""] = new_number(), self._new_actor(head["NodeID"])
            self.transport = RayTransport(actor)
            cleanup.callback(self._stop_all)
            settings = AgentSettings(number, timeouts(), keys=self._keys, for_driver=True)
            (self._address,) = deadline.get([actor.host.remote(settings)], "starting the coordinator")
        else:
            listener = network.listen(ray.util.get_node_ip_address())
            self._address = listener.getsockname()[:2]
            agent = AgentProcess(listener=listener, keys=self._keys, for_driver=True)
            self.transport = SocketTransport(agent.socket)
            cleanup.callback(agent.close)
            cleanup.callback(self._stop_all)

    def is_connected(self) -> bool:
        """False once the script has shut Ray down, even if it has connected again."""
        return connection.identity() == self._connection

    def number_of(self, node: str) -> int:
        return self._actors[node][0]

    def start(self, nodes: Iterable[str], deadline: Deadline) -> None:
        """Block until each of ``nodes`` has an agent that reaches the coordinator. One that is running is kept."""
        with ExitStack() as stack:
            calls = {}
            for node in sorted(set(nodes)):
                stack.enter_context(self._locks[node])
                if not self._is_running(node, deadline):
                    number, actor = self._actors[node] = new_number(), self._new_actor(node)
                    calls[node] = actor.join.remote(
                        AgentSettings(number, timeouts(), self._address, keys=self._keys, for_driver=True)
                    )
            for node, call in calls.items():
                if fault := deadline.get([call], "starting the actors", node)[0]:
                    raise network.Unreachable(fault)

    def _is_running(self, node: str, deadline: Deadline) -> bool:
        if node not in self._actors:
            return False
        with suppress(RayError):
            if deadline.get([self._actors[node][1].is_running.remote()], "asking an actor", node)[0]:
                return True
        ray.kill(self._actors[node][1])
        return False

    def _new_actor(self, node: str) -> Any:
        """It reserves nothing. The workers' resources are held by their placement group."""
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        options = {"num_cpus": 0, "max_restarts": 0, "enable_task_events": False, "runtime_env": self._runtime_env}
        return self._class.options(**options, scheduling_strategy=strategy).remote()

    def _stop_all(self) -> None:
        # Any call of Ray would start a local one, once the script has shut it down.
        if (actors := [actor for _, actor in self._actors.values()]) and self.is_connected():
            with suppress(*_FAULTS):
                ray.wait([each.stop.remote() for each in actors], num_returns=len(actors), timeout=timeouts().shutdown)
                for each in actors:
                    ray.kill(each)


class RayTransport:
    """The `Transport` to a coordinator in an actor. Ray runs one caller's calls in order."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._receiving: Any = None

    def send(self, data: bytes) -> None:
        try:
            self._actor.send.remote(data)
        except _FAULTS as error:
            raise ConnectionError(str(error)) from error

    def receive(self, timeout: float) -> bytes:
        try:
            if not ray.is_initialized():
                raise ConnectionError("The connection to Ray has ended.")
            # On a link that has gone silent, `ray.get` would block beyond its timeout.
            self._receiving = self._receiving or self._actor.receive.remote(timeout).future()
            data: bytes = self._receiving.result(timeout + 1)
        except TimeoutError:
            return b""  # It may wait behind a large upload.
        except _FAULTS as error:
            raise ConnectionError(" ".join(str(error).split())) from error
        self._receiving = None
        return data
