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
from types import FunctionType
from typing import Any

import cloudpickle
import torch

from lightning_hetero import compat
from lightning_hetero.devices import choice, rng
from lightning_hetero.launch import network, start
from lightning_hetero.launch.job import Job
from lightning_hetero.launch.watch import is_echo
from lightning_hetero.remote import ambient, parcel, proxies, sources
from lightning_hetero.remote.anchors import Anchors
from lightning_hetero.remote.ledger import Claim, Kept
from lightning_hetero.remote.link import Link
from lightning_hetero.remote.messages import Failure, Order, Outcome, Preface, Welcome
from lightning_hetero.remote.mirror import Mirror

_REACH = 10.0  # Seconds to reach a store that is known to be up.


def main() -> None:
    descriptor, scratch = sys.argv[1:]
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
        link.send("done", Failure.of(error), None, None)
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
        self._kept: dict[int, dict[str, tuple[Any, bool]]] = {}
        self._around: ambient.Surroundings | None = None
        self._anchors = Anchors()
        self._proxies: dict[Any, Any] = {}
        link.key, link.find = self._argument_key, self._find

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
        preface: Preface = link.receive()
        order, anchors = self._open(preface)
        self._adapt(order)
        trainer, first = order.trainer, self._welcome.role.rank == 0
        owners = [trainer.lightning_module, order.datamodule]
        # Every rank keeps its own data, but only rank 0's changes go back.
        watched = anchors if first else [each for each in owners if each is not None]
        mirror = Mirror(trainer, watched, order.datamodule, self._key)
        self._put_back(owners, preface.claim)
        link.send("ready", {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in preface.packages})
        link.receive()
        ambient.apply(order.ambient)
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
        kept = self._keep(owners, preface.claim, mirror)
        try:
            outcome = self._outcome(trainer, result, mirror, is_fit) if first else None
            link.send("done", failure, outcome, kept, key=self._key)
        except Exception as error:
            path = parcel.culprit({"the result": result}, self._key)
            named = TypeError(f"{path}, cannot be pickled, so it cannot go back to the driver.") if path else error
            link.send("done", failure := failure or Failure.of(named), None, None)
        self._anchors, self._proxies = Anchors(), {}
        return failure is None

    def _open(self, preface: Preface) -> tuple[Order, list[Any]]:
        """The next order, and those of its anchors that a run may change."""
        ambient.enter(preface.surroundings, self._around, self._welcome.has_folder)
        self._around = preface.surroundings
        sources.install(preface.sources, self._scratch)
        load = parcel.unpacker(self._link.next_parcel(), self._find)
        try:
            order, anchors, copied = load(), load(), load()
        except ImportError as error:
            error.add_note("hetero: install it on that node, or name it in RayCluster(runtime_env=...).")
            raise
        for each in copied:
            # A checkpoint names the script's classes, and pickle looks them up.
            if each.__module__ == "__main__" and each.__qualname__.isidentifier():
                setattr(sys.modules["__main__"], each.__qualname__, each)
        self._anchors = Anchors([*anchors, *copied])
        return order, anchors

    def _put_back(self, owners: list[Any], claim: Claim) -> None:
        self._kept = {number: kept for number, kept in self._kept.items() if number in claim.alive}
        for owner, (number, names) in _claimed(owners, claim):
            kept = self._kept.pop(number, {})
            vars(owner).update({name: kept[name][0] for name in names if name in kept})

    def _keep(self, owners: list[Any], claim: Claim, mirror: Mirror) -> list[Kept]:
        for owner, (number, _) in _claimed(owners, claim):
            self._kept[number] = mirror.kept(owner)
        kept = [self._kept[each[0]] if each else {} for each in claim.owners]
        return [{name: is_data for name, (_, is_data) in each.items()} for each in kept]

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
            self._anchors.stand_in(plain, bar)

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
        return self._anchors.key(value) or proxies.key_of(value)

    def _argument_key(self, value: Any) -> Any:
        """A logger must get tensors and modules as they are now, and the driver's are as the run found them."""
        if type(value) is proxies.Same:
            return self._anchors.key(value.anchor)
        is_fixed = issubclass(type(value), type | FunctionType) or type(value).__name__ == "Trainer"
        return self._key(value) if is_fixed else proxies.key_of(value)

    def _find(self, key: Any) -> Any:
        what, *details = key
        if what == "anchor":
            return self._anchors.objects[details[0]]
        if details[0] not in self._proxies:
            logger = partial(proxies.LoggerProxy, rank=self._welcome.role.rank)
            make = logger if what == "logger" else proxies.DriverDisk
            self._proxies[details[0]] = make(self._link, *details)
        return self._proxies[details[0]]


def _claimed(owners: list[Any], claim: Claim) -> list[tuple[Any, tuple[int, list[str]]]]:
    return [(owner, each) for owner, each in zip(owners, claim.owners, strict=True) if each]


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
