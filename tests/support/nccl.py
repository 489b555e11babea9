"""A stand-in for NCCL that carries CPU tensors over the bridge, and reports each breach of NCCL's rules.

A breach would be a hang or a crash on real GPUs. Here it adds a line to a file. The rules are:

- Ranks issue the collectives of the groups that they share in one order.
- Making a communicator is collective and blocks: no rank splits alone, and none connects inside backward.
- A process reads its interface once.
- An abort waits for other groups' work, unless all are aborted in one group call.
- A failed collective leaves garbage, and only a wait with a timeout tells the host.
- torch's watchdog ends the process after a failure, or first sleeps for a minute, unless it is told otherwise.

A device such as "cpu:1" counts as a GPU. So does "cpu" if STANDIN_NCCL_EVERYWHERE is set.
"""

import json
import math
import os
import socket
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from lightning_hetero.comm.bridge import BridgeProcessGroup, algorithms
from lightning_hetero.comm.bridge.handshake import connect_mesh
from lightning_hetero.comm.bridge.work import BridgeWork
from lightning_hetero.devices import KINDS
from lightning_hetero.devices.cpu import Cpu

process = None


def gpus(count):
    return [torch.device("cpu", index) for index in range(count)]


def breach(text):
    with open(process.log, "a") as file:
        print(text, file=file)


def breaches(log):
    return set(Path(log).read_text().splitlines()) if Path(log).exists() else set()


class MaybeGpu(Cpu):
    @property
    def team_backend(self):
        return "nccl" if self.device.index is not None or "STANDIN_NCCL_EVERYWHERE" in os.environ else None

    @property
    def backends(self):
        return (*Cpu.backends, *filter(None, [self.team_backend]))


class Nccl(BridgeProcessGroup):
    Options = SimpleNamespace
    bound_device_id = property(lambda self: process.bound)

    def __init__(self, store, rank, size, options):
        super().__init__(connect_mesh(store, rank, size, options._timeout.total_seconds()))
        self.key, self.hosts, self.is_aborted, self.is_used = options.group_name, set(), False, False
        self._settings = dict(os.environ)
        process.groups.append(self)

    def abort(self):
        others = [each for each in process.groups if each is not self and each.is_used]
        if others and not process.in_group_call:
            breach("a group was aborted alone while others were open")
        self.is_aborted = True
        self.shutdown()

    def shutdown(self):
        process.groups = [each for each in process.groups if each is not self]
        process.issued.pop(self.key, None)
        super().shutdown()

    def fail(self):
        if self._settings.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0":
            breach("the watchdog ended the process")
        if int(self._settings.get("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", 15_000)) > 1000:
            breach("the watchdog slept after a failure")

    def _get_backend(self, device):
        return self

    def _group_start(self):
        process.in_group_call = True

    def _group_end(self):
        process.in_group_call = False

    def _set_sequence_number_for_group(self):
        pass

    def _start(self, task, stage, outputs, opts):
        if self.is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted.")
        if not self.is_used and torch._C._current_graph_task_id() != -1:
            breach("a group connected inside backward")
        _read_interface()
        self.is_used = True
        process.issued[self.key] += 1
        own = {"issued": dict(process.issued), "host": socket.gethostname(), "interface": process.interface}

        def run():
            stage.wait_for_inputs()
            self._compare(own, list(map(json.loads, algorithms.share(self._mesh, "rules", json.dumps(own).encode()))))
            process.before_transfer()
            task()

        return Queued(self, self._queue.submit(run, True), stage, outputs)

    def _compare(self, own, everyone):
        self.hosts = {each["host"] for each in everyone}
        if len(self.hosts) > 1 and own["interface"] == "=lo":
            breach("a process that is tied to loopback dialled another machine")
        for theirs in everyone:
            if any(theirs["issued"].get(key, count) != count for key, count in own["issued"].items()):
                breach("ranks ordered two groups differently")


class Queued(BridgeWork):
    def __init__(self, group, *arguments):
        super().__init__(*arguments)
        self._group = group

    def wait(self, timeout=None):
        try:
            return super().wait(timeout)
        except Exception as error:
            self._group.fail()
            for tensor in self._outputs:
                tensor.detach().fill_(math.nan if tensor.is_floating_point() else 1)
            if timeout:
                raise dist.DistBackendError(f"NCCL error: {error}") from None
            return True


def _read_interface():
    process.interface = process.interface or os.environ.get("NCCL_SOCKET_IFNAME", "any")


@contextmanager
def installed(log):
    """Yields this process's state, in which `before_transfer` may be set to hold a collective up."""
    global process
    process = SimpleNamespace(log=log, groups=[], issued=Counter(), interface=None, bound=None, in_group_call=False)
    process.before_transfer = lambda: None
    stock = SimpleNamespace(
        init=dist.init_process_group, make=c10d._new_process_group_helper, load=c10d._tensor_to_object
    )

    def init(*arguments, device_id=None, **options):
        stock.init(*arguments, **options)
        process.bound = device_id
        if device_id:
            _read_interface()

    def make(size, rank, members, backend, *arguments, device_id=None, **options):
        def split(_):
            if backend != "nccl":
                breach("a rank waited in a split that the members never made")

        with mock.patch.object(c10d, "_get_split_source", return_value=SimpleNamespace(perform_nocolor_split=split)):
            return stock.make(size, rank, members, backend, *arguments, **options)

    def load(tensor, size, group, *arguments):
        if isinstance(carrier := group or dist.group.WORLD, Nccl) and len(carrier.hosts) > 1:
            breach("a pickle crossed between machines")
        return stock.load(tensor, size, group, *arguments)

    with ExitStack() as stack:
        for owner, name, value in [
            (c10d, "ProcessGroupNCCL", Nccl),
            (c10d, "is_nccl_available", lambda: True),
            (c10d, "_new_process_group_helper", make),
            (c10d, "_tensor_to_object", load),
            (dist, "is_nccl_available", lambda: True),
            (dist, "init_process_group", init),
            (torch.cuda.nccl, "version", lambda: (2, 0, 0)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.enter_context(mock.patch.dict(KINDS, cpu=MaybeGpu))
        yield process
        if dist.is_initialized():
            dist.destroy_process_group()
