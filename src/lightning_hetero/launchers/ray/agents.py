"""Starting the coordinator and the agents of a driver's run on Ray."""

import secrets
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lightning_hetero.base.timeouts import timeouts
from lightning_hetero.control import network
from lightning_hetero.control.agent_process import AgentProcess, new_number, pem_for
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
        self._pem = pem_for(secrets.token_bytes(32))
        self._actors: dict[int, Any] = {}
        """By the agent's number."""
        self._stopping: list[threading.Thread] = []
        self.transport: Transport
        if connection.is_client():
            (head,) = (each for each in ray.nodes() if each["Alive"] and "node:__internal_head__" in each["Resources"])
            strategy = NodeAffinitySchedulingStrategy(head["NodeID"], soft=False)
            number, actor = new_number(), self.new_actor(num_cpus=0, scheduling_strategy=strategy)
            self._actors[number], self.transport = actor, RayTransport(actor)
            cleanup.callback(self._stop_all)
            settings = AgentSettings(number, timeouts(), pem=self._pem)
            (self._address,) = deadline.get([actor.host.remote(settings)], "starting the coordinator")
        else:
            listener = network.listen(ray.util.get_node_ip_address())
            self._address = listener.getsockname()
            agent = AgentProcess(listener=listener, pem=self._pem)
            self.transport = SocketTransport(agent.socket)
            cleanup.callback(agent.close)
            cleanup.callback(self._stop_all)

    def is_connected(self) -> bool:
        """False once the script has shut Ray down, even if it has connected again."""
        return connection.identity() == self._connection

    def new_actor(self, **options: Any) -> Any:
        common = {"max_restarts": 0, "enable_task_events": False, "runtime_env": self._runtime_env}
        return self._class.options(**common, **options).remote()

    def start(self, actors: Sequence[Any], deadline: Deadline, node: str | None = None) -> list[int]:
        """Block until each of ``actors`` runs an agent that reaches the coordinator, and return their numbers."""
        numbers = [new_number() for _ in actors]
        settings = [AgentSettings(number, timeouts(), self._address, pem=self._pem) for number in numbers]
        calls = [actor.join.remote(each) for actor, each in zip(actors, settings, strict=True)]
        if fault := next(filter(None, deadline.get(calls, "starting the actors", node)), None):
            raise network.Unreachable(fault)
        self._actors.update(zip(numbers, actors, strict=True))
        return numbers

    def stop(self, agent: int) -> None:
        """End an agent and its worker. Returns at once."""
        thread = threading.Thread(target=self._stop, args=[self._actors.pop(agent)], name="hetero-stop", daemon=True)
        self._stopping = [*(each for each in self._stopping if each.is_alive()), thread]
        thread.start()

    def join(self) -> None:
        """Block until every `stop` has ended, so that no call of Ray is open and the script may shut Ray down."""
        for thread in self._stopping:
            thread.join()

    def _stop(self, *actors: Any) -> None:
        # Any call of Ray would start a local one, once the script has shut it down.
        with suppress(*_FAULTS):
            if self.is_connected():
                ray.wait([each.stop.remote() for each in actors], num_returns=len(actors), timeout=timeouts().shutdown)
            for each in actors if self.is_connected() else ():
                ray.kill(each)

    def _stop_all(self) -> None:
        actors, self._actors = self._actors, {}
        if actors:
            self._stop(*actors.values())
        self.join()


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
            self._receiving = self._receiving or self._actor.receive.remote(timeout)
            data: bytes = ray.get(self._receiving, timeout=timeout + 1)
        except GetTimeoutError:
            return b""  # It may wait behind a large upload.
        except _FAULTS as error:
            raise ConnectionError(" ".join(str(error).split())) from error
        self._receiving = None
        return data
