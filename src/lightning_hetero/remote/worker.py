"""The worker process: one rank, which runs each call of the Trainer that its driver sends."""

import gc
import multiprocessing.reduction
import os
import shutil
import signal
import sys
from collections import ChainMap
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from lightning_hetero import compat
from lightning_hetero.devices import choice, rng
from lightning_hetero.launch import network, start
from lightning_hetero.launch.job import Job
from lightning_hetero.launch.watch import is_echo
from lightning_hetero.remote import ambient, parcel, proxies, sources
from lightning_hetero.remote.link import Link
from lightning_hetero.remote.messages import Failure, Order, Outcome, Welcome
from lightning_hetero.remote.mirror import Mirror

_REACH = 10.0  # Seconds to reach a store that is known to be up.


def main() -> None:
    descriptor, scratch = sys.argv[1:]
    del sys.argv[1:]
    # It is inherited as ignored from a process that runs in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    vars(multiprocessing.reduction)["dump"] = _dump_for_spawn

    def vanish() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    link = Link(int(descriptor), vanish)
    worker = _Worker(link, Path(scratch))
    try:
        worker.join(link.receive())
        while worker.serve():
            gc.collect()
    except BaseException as error:
        link.send("done", Failure.of(error), None)
    # The driver ends a worker that has failed, once it has heard from the others.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if worker.job:
        worker.job.watch.close()
        if worker.job.role.rank and worker.job.watch.failed:
            os._exit(1)  # That frees rank 0, which has the state to send, from any collective.
    while True:
        link.next_parcel()


class _Worker:
    def __init__(self, link: Link, scratch: Path) -> None:
        self.job: Job | None = None
        self._link, self._scratch = link, scratch
        self._data: dict[str, Any] = {}
        self._anchors: list[Any] = []
        self._places: dict[int, int] = {}
        self._proxies: dict[Any, Any] = {}

    def join(self, welcome: Welcome) -> None:
        self._welcome, role = welcome, welcome.role
        hosts, port = [network.LOOPBACK], 0
        if role.rank == 0:
            store, port = network.serve_store("" if welcome.address else network.LOOPBACK, 0)
            hosts = network.candidates(welcome.address) if welcome.address else hosts
        if welcome.on_cluster:
            _check_device(torch.device(welcome.devices[role.local_rank]))
        self._link.send("ready", (hosts, port))
        hosts, port = self._link.receive()
        address = welcome.address or network.LOOPBACK
        if role.rank:
            try:
                store, reached = network.reach_store(hosts, port, "rank 0", _REACH, _REACH)
            except network.Unreachable as error:
                raise network.Unreachable(f"{error} Let its firewall admit the other nodes on every port.") from None
            address = reached
        start.adopt(job := Job(store, role, address))
        job.export({"MASTER_ADDR": address, "MASTER_PORT": str(port)})
        self.job = job
        self._link.send("ready", None)

    def serve(self) -> bool:
        """Carry out one order, and say whether it went well."""
        link = self._link
        order, versions = self._open()
        self._adapt(order)
        trainer, first = order.trainer, self._welcome.role.rank == 0
        # Every rank keeps its own data, but only rank 0's changes go back.
        mirror = Mirror(trainer, order.anchors if first else [], order.datamodule, self._key)
        link.send("ready", versions)
        link.receive()
        ambient.apply(order.ambient, keep_folder=self._welcome.has_folder)
        result, failure, is_fit = None, None, trainer.state.fn == "fit"
        try:
            with proxies.drivers_files(trainer, link):
                result = compat.run_stage(trainer, order.function, *order.args, **order.kwargs)
                link.ask("answer")  # An error of a call that was not awaited comes back no later than this.
        except BaseException as error:
            failure = Failure.of(error, is_echo(error))
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            if self.job:
                self.job.watch.close()
        self._data = mirror.data()
        try:
            link.send("done", failure, self._outcome(trainer, result, mirror, is_fit) if first else None)
        except Exception as error:
            path = parcel.culprit({"the result": result}, self._key)
            named = TypeError(f"{path}, cannot be pickled, so it cannot go back to the driver.") if path else error
            link.send("done", failure := failure or Failure.of(named), None)
        self._anchors, self._places, self._proxies = [], {}, {}
        return failure is None

    def _open(self) -> tuple[Order, dict[str, str]]:
        """The next order, and this machine's versions of the packages that it uses."""
        link = self._link
        link.key, link.find = self._key, self._find
        own, packages, replaced = link.receive()
        sources.install(own, self._scratch)
        load = parcel.unpacker(link.next_parcel(), self._find)
        try:
            order, copied = load(), load()
        except ImportError as error:
            error.add_note("hetero: install it on that node, or name it in RayCluster(runtime_env=...).")
            raise
        for each in copied:
            # A checkpoint names the script's classes, and pickle looks them up.
            if each.__module__ == "__main__" and each.__qualname__.isidentifier():
                setattr(sys.modules["__main__"], each.__qualname__, each)
        if replaced is not None:
            vars(order.datamodule).update({name: data for name, data in self._data.items() if name not in replaced})
        self._data, self._anchors = {}, [*order.anchors, *copied]
        self._places = {id(each): place for place, each in enumerate(self._anchors)}
        return order, {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in packages}

    def _adapt(self, order: Order) -> None:
        """Make the driver's Trainer into this rank's."""
        trainer, strategy = order.trainer, order.trainer.strategy
        if self._welcome.on_cluster:
            legacy = compat.module(trainer, "trainer").__name__.startswith("pytorch_lightning")
            strategy.accelerator = import_module("lightning_hetero" + ".pytorch_lightning" * legacy).HeteroAccelerator()
        strategy.parallel_devices = [torch.device(each) for each in self._welcome.devices]
        strategy.cluster, strategy.num_nodes, strategy.has_driver = None, 1, True
        compat.rewire(trainer, partial(self._link.ask, "find_checkpoint"))
        if order.compiler is not None:
            compat.compile_again(trainer.lightning_module, order.compiler)
        bars = compat.module(trainer, "callbacks")
        if order.in_notebook and type(bar := trainer.progress_bar_callback) is bars.RichProgressBar:
            # Rich draws in a notebook only from the kernel's own process.
            trainer.callbacks[trainer.callbacks.index(bar)] = plain = bars.TQDMProgressBar()
            self._places[id(plain)] = self._places[id(bar)]

    def _outcome(self, trainer: compat.Trainer, result: Any, mirror: Mirror, is_fit: bool) -> Outcome:
        strategy = trainer.strategy
        if is_fit and trainer.optimizers:
            state = {
                "optimizer_states": [strategy.optimizer_state(each) for each in trainer.optimizers],
                "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            }
            try:
                proxies.upload(self._link, None, state)
            except Exception as error:
                print(f"hetero: the optimizers' state cannot go back to the driver: {error!r}", file=sys.stderr)
        own = {name: getattr(strategy, name) for name in ("fit_state", "last_plan", "num_nodes")}
        precision = trainer.precision_plugin.state_dict()
        return Outcome(result, mirror.changes(), own, precision, rng.capture(), is_fit and bool(trainer.optimizers))

    def _key(self, value: Any) -> Any:
        place = self._places.get(id(value))
        return proxies.key_of(value) if place is None else ("anchor", place)

    def _find(self, key: Any) -> Any:
        what, *details = key
        if what == "anchor":
            return self._anchors[details[0]]
        if details[0] not in self._proxies:
            make = (
                partial(proxies.LoggerProxy, rank=self._welcome.role.rank) if what == "logger" else proxies.DriverDisk
            )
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
    """A spawned loader worker, as on a Mac, has no script to import a dataset's class from."""

    reducers = vars(multiprocessing.reduction.ForkingPickler)["_extra_reducers"]
    table = ChainMap(reducers, cloudpickle.Pickler.dispatch_table)

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        dispatch_table = table

    Pickler(file, protocol).dump(value)
