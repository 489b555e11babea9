"""The worker process, which is one rank and runs each call that its driver sends."""

import gc
import multiprocessing.reduction
import os
import shutil
import signal
import sys
from collections import ChainMap
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import torch

from lightning_hetero.base import serialization
from lightning_hetero.base.errors import RankFailure
from lightning_hetero.control.child import SCRATCH
from lightning_hetero.control.quorum import QuorumRequest
from lightning_hetero.devices import choice
from lightning_hetero.lightning.remote import proxies
from lightning_hetero.lightning.remote.worker_launcher import failure_of
from lightning_hetero.remote import process_state, sources
from lightning_hetero.remote.ledger import Kept
from lightning_hetero.remote.messages import CallSetup, RemoteError, WorkerSetup
from lightning_hetero.remote.shared_objects import SharedObjects
from lightning_hetero.remote.worker.call import WorkerCall, WorkerContext
from lightning_hetero.remote.worker.connection import DriverConnection
from lightning_hetero.remote.worker.membership import ElasticMembership


def main() -> None:
    scratch = os.environ.pop(SCRATCH)
    vars(multiprocessing.reduction)["dump"] = _dump_for_spawn

    def kill_self() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    link = DriverConnection(kill_self)
    worker = _Worker(link, Path(scratch))
    try:
        worker.report_ready()
        while worker.serve():
            gc.collect()
    except BaseException as error:
        worker.finish(RemoteError.of(error), QuorumRequest(), None)
    # The driver ends a worker that has failed, once it has heard from the others.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(RankFailure):
        while True:
            link.next_payload()
    kill_self()


class _Worker:
    """Receives calls from the driver, runs them, and keeps the data that ``setup`` made between them."""

    def __init__(self, link: DriverConnection, scratch: Path) -> None:
        self._link, self._scratch = link, scratch
        self._kept: dict[int, dict[str, tuple[Any, bool]]] = {}
        self._environment: process_state.ProcessEnvironment | None = None
        self._shared_objects = SharedObjects()
        self._proxies: dict[Any, Any] = {}
        link.key, link.find = self._argument_key, self._find
        self._setup: WorkerSetup = link.receive()
        self._membership = ElasticMembership(link.client, self._setup, link.send)
        link.on_frame, self._membership.on_quorum = self._membership.on_frame, self._log_missed

    @property
    def _is_on_ray(self) -> bool:
        return not (self._setup.placement.is_local or self._setup.placement.is_optional)

    def report_ready(self) -> None:
        """Tell the driver that this worker is ready, or raise if its device is missing."""
        if self._is_on_ray:
            _check_device(torch.device(self._setup.placement.device))
        self._link.send("ready")

    def finish(self, failure: RemoteError | None, request: QuorumRequest, kept: list[Kept] | None) -> None:
        """Tell the coordinator and the driver that this worker's call has ended."""
        if failure:
            self._membership.report_failure(failure)
        self._membership.report_end(request)
        self._link.send("done", failure, kept)

    def serve(self) -> bool:
        """Block for the next call, run it, and return whether it succeeded."""
        link = self._link
        self._shared_objects, self._proxies = SharedObjects(), {}
        setup: CallSetup = link.receive()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self._membership.begin(setup.rules)
        call, global_settings = self._open_call(setup)
        link.send("opened", {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in setup.packages})
        process_state.apply(global_settings)
        result, failure = None, None
        try:
            result = call.run()
            link.ask("answer")  # An error of a call that was not awaited comes back no later than this.
            if call.must_start_again:
                link.send("again")
                return True
        except BaseException as error:
            failure = failure_of(error)
        # From here on, an interrupt could only lose the result.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        kept = call.close(failure is not None)
        if call.is_global_zero:
            self._send_result(call, result)
        self.finish(failure, call.quorum_request, kept)
        if self._membership.wait_for("send_result", "release").op == "send_result":
            self._send_result(call, result)
            self._membership.wait_for("release")
        self._membership.leave_group()
        self._shared_objects, self._proxies = SharedObjects(), {}
        return failure is None

    def _send_result(self, call: WorkerCall, result: Any) -> None:
        try:
            self._link.send("outcome", call.outcome(result), None, key=self._key)
        except Exception as error:
            path = serialization.find_unpicklable({"the result": result}, self._key)
            named = TypeError(f"{path}, cannot be pickled, so it cannot go back to the driver.") if path else error
            self._link.send("outcome", None, RemoteError.of(named))

    def _open_call(self, setup: CallSetup) -> tuple[WorkerCall, process_state.GlobalSettings]:
        """Unpickle and open the next call, and return it with the driver's settings of torch and the like."""
        process_state.apply_environment(setup.environment, self._environment, self._setup.has_folder)
        self._environment = setup.environment
        sources.install(setup.sources, self._scratch)
        load = serialization.unpacker(self._link.next_payload(), self._find)
        try:
            (call, global_settings), changeable, copied = load(), load(), load()
        except ImportError as error:
            if self._is_on_ray:
                error.add_note("hetero: install it on that node, or name it in RayCluster(runtime_env=...).")
            raise
        for each in copied:
            # A checkpoint names the script's classes, and pickle looks them up.
            if each.__module__ == "__main__" and each.__qualname__.isidentifier():
                setattr(sys.modules["__main__"], each.__qualname__, each)
        self._shared_objects = shared = SharedObjects([*changeable, *copied])
        connection = (self._link, self._membership, self._setup.placement)
        call.open(WorkerContext(*connection, setup, shared, changeable, self._key, self._find, self._kept))
        return call, global_settings

    def _log_missed(self) -> None:
        for each in self._proxies.values():
            if type(each) is proxies.LoggerProxy:
                each.log_missed()

    def _key(self, value: Any) -> Any:
        return self._shared_objects.key(value) or proxies.key_of(value)

    def _argument_key(self, value: Any) -> Any:
        """Return the pickle key for a call to the driver. Tensors and modules go by value: the driver's are stale."""
        if type(value) is proxies.ByReference:
            return self._shared_objects.key(value.value)
        is_fixed = issubclass(type(value), type | FunctionType) or type(value).__name__ == "Trainer"
        return self._key(value) if is_fixed else proxies.key_of(value)

    def _find(self, key: Any) -> Any:
        """Return the shared object or the proxy that a key in the driver's pickle stands for."""
        what, *details = key
        if what == "shared":
            return self._shared_objects.objects[details[0]]
        if details[0] not in self._proxies:
            logger = partial(proxies.LoggerProxy, is_rank_zero=lambda: self._membership.is_rank_zero)
            make = logger if what == "logger" else proxies.DriverCheckpointIO
            self._proxies[details[0]] = make(self._link, *details)
        return self._proxies[details[0]]


def _check_device(device: torch.device) -> None:
    if device not in (present := choice.present()):
        raise RuntimeError(
            f"Ray counts a GPU on this node, but its torch ({torch.__version__}) finds only "
            f"{', '.join(map(str, present))}, and not {device}. Install a torch that is built for that GPU, "
            "start the node with --num-gpus=0, or pick in RayCluster(workers=...)."
        )


def _dump_for_spawn(value: Any, file: Any, protocol: int | None = None) -> None:
    """Pickle with cloudpickle, since a spawned loader worker, as on a Mac, has no script to import classes from."""
    reducers = vars(multiprocessing.reduction.ForkingPickler)["_extra_reducers"]
    table = ChainMap(reducers, cloudpickle.Pickler.dispatch_table)

    class SpawnPickler(cloudpickle.Pickler):  # type: ignore[misc]
        dispatch_table = table

    SpawnPickler(file, protocol).dump(value)
