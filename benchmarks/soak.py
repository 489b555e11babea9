"""One fit on four nodes through 300 random kills, freezes and arrivals, and the time that each loss costs.

Needs Linux and the right to make namespaces. docs/performance.md explains the method.
"""

import argparse
import ctypes
import json
import os
import random
import re
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from threading import Thread
from typing import NamedTuple

import lightning as L
import psutil
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_hetero import HeteroStrategy, RayCluster

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support import rays
from support.command import HETERO
from support.console import Console
from support.lan import Lan, can_make_namespaces

SAMPLES, BATCH, HANG = 1000, 48, 120
AFTER_KILL, TOLERANCE = 2, 1e-9
# A leak grows in every stretch of events, and a library's cache or the allocator's reserve only until it is full.
STRETCHES = 3
LEEWAY = {"MB resident": 10, "MB in use": 0.5, "Python objects": 2000, "open files": 0, "threads": 0}


def heap():
    """What this process holds now, by glibc's and Python's own counts."""

    class Info(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("rest", ctypes.c_size_t * 5))

    (count := ctypes.CDLL(None).mallinfo2).restype = Info
    info = count()
    return {"MB in use": (info.mapped + info.rest[2]) / 2**20, "Python objects": sys.getallocatedblocks()}


def publish(value, path):
    (draft := path.with_name(f".{os.getpid()}")).write_text(json.dumps(value))
    draft.replace(path)


def publish_heap(folder):
    while True:
        publish(heap(), Path(folder, f"{os.getpid()}.heap"))
        time.sleep(0.2)


class Model(L.LightningModule):
    """Training forgets an early mistake, so `witness` does not: it adds up every step's samples, by step."""

    def __init__(self, folder=None):
        super().__init__()
        self.layer, self.witness = torch.nn.Linear(256, 256), torch.nn.Parameter(torch.zeros(()))
        self.folder = folder

    def loss(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def training_step(self, batch):
        # Without some work to share, no second rank would pay.
        time.sleep(0.006 * len(batch[0]) * bool(self.folder))
        return self.loss(batch) + self.witness * (batch[2] * (1 + self.global_step % 7)).sin().mean()

    def validation_step(self, batch):
        self.log("loss", self.loss(batch))

    def on_train_batch_end(self, *_):
        if self.folder:
            status = {"time": time.time(), "ranks": self.trainer.world_size, "rank": self.global_rank}
            publish(status, Path(self.folder, f"{os.getpid()}.status"))
            publish(heap(), Path(self.folder, f"{os.getpid()}.heap"))

    def on_train_epoch_end(self):
        self.trainer.should_stop = bool(self.folder) and Path(self.folder, "stop").exists()

    def configure_optimizers(self):
        groups = [{"params": self.layer.parameters(), "weight_decay": 0.01}, {"params": [self.witness]}]
        return torch.optim.SGD(groups, lr=0.05, momentum=0.9)


def train(folder=None, epochs=-1, on_ray=False, sharding="none"):
    """On the nodes until told to stop, or with no ``folder`` as the reference."""
    if folder:
        Thread(target=publish_heap, args=[folder], daemon=True).start()
    L.seed_everything(0, verbose=False)
    data = TensorDataset(torch.randn(SAMPLES, 256), torch.randint(256, (SAMPLES,)), torch.arange(SAMPLES).double())
    strategy = HeteroStrategy(global_batch_size=BATCH, sharding=sharding, cluster=RayCluster() if on_ray else None)
    options = {"strategy": strategy, "accelerator": "hetero"}
    trainer = L.Trainer(
        precision="64-true",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(folder),
        **options if folder else {"accelerator": "cpu"},
    )
    order = DistributedSampler(data, 1, 0)
    trainer.fit(model := Model(folder), DataLoader(data, BATCH, sampler=order), DataLoader(data, 100))
    return model.state_dict(), trainer.current_epoch, trainer.global_step


class Chaos:
    """It strikes from outside, so at any point of a step, a validation, a save or a recovery.

    Args:
        node: Given a host, returns a context in which that host is a node.
        hurries: Whether a loss may come before the run has recovered from the last, which a sharded one cannot survive.
    """

    def __init__(self, lan, node, fit, seed, hurries):
        self.counts, self.delays = Counter(), {"kill": [], "freeze": []}
        self.spared = None
        self._lan, self._node, self._fit, self._random, self._hurries = lan, node, fit, random.Random(seed), hurries
        self._struck, self._frozen = set(), set()
        self.extra_node = ExitStack()
        self._has_extra_node = False

    def ranks(self):
        """The latest status of each live process that has ended a step, by its id."""
        found = {int(each.stem): json.loads(each.read_text()) for each in self._lan.folder.glob("*.status")}
        # A long run sees process ids used again, so those that have ended are forgotten.
        for pid in [each for each in found.keys() | self._struck if not psutil.pid_exists(each)]:
            (self._lan.folder / f"{pid}.status").unlink(missing_ok=True)
            self._struck.discard(pid)
            found.pop(pid, None)
        return {pid: status for pid, status in found.items() if pid not in self._struck}

    def wait_for(self, condition, what):
        deadline = time.monotonic() + HANG
        while not condition():
            if self._fit.done():
                self._fit.result()
            if self._fit.done() or time.monotonic() > deadline:
                raise SystemExit(f"HUNG or ended, waiting for {what}.")
            time.sleep(0.01)

    def settle(self):
        """Until all four nodes' workers train."""
        self._add_node()
        self.wait_for(lambda: [each["ranks"] for each in self.ranks().values()] == [4] * 4, "all workers")
        time.sleep(3)

    def strike(self):
        kind = self._random.choices(["kill", "freeze", "kill a newcomer", "node"], [5, 2, 1, 2])[0]
        pick, pause, hurry = self._random.random(), self._random.uniform(0, 2), self._random.random() < 0.2
        self.wait_for(lambda: len(self.ranks()) > 1, "a second rank")
        time.sleep(pause)
        ranks, on_extra_node = self.ranks(), set(self._lan.hosts[3].processes())
        targets = sorted(ranks.keys() - {self.spared}, key=lambda pid: ranks[pid]["rank"])
        if kind == "node" and not self._has_extra_node:
            kind = "a node arrives"
            self._add_node()
        elif kind == "node" and self.ranks().keys() - on_extra_node and self.spared not in on_extra_node:
            kind = "a node leaves"
            self._struck |= on_extra_node
            self.extra_node.close()
            self._has_extra_node = False
        elif kind == "kill a newcomer" and (starting := self._starting()):
            self._signal(starting[0], signal.SIGKILL)
        else:
            kind, victim = "freeze" if kind == "freeze" else "kill", targets[int(pick**2 * len(targets))]
            self.counts["of which on rank 0"] += self.ranks()[victim]["rank"] == 0
            self._signal(victim, signal.SIGSTOP if kind == "freeze" else signal.SIGKILL)
            self._frozen |= {victim} if kind == "freeze" else set()
            if not (hurry and self._hurries):
                # After a kill, the ranks may still be waiting to notice an earlier freeze.
                cause = "freeze" if any(map(psutil.pid_exists, self._frozen)) else "kill"
                self.delays[cause].append(self._until_training(time.time()))
                self._frozen.clear()
        if not self._hurries:
            self._until_training(time.time())
        self.counts[kind] += 1

    def _until_training(self, struck):
        """To the end of the first step without the lost rank."""

        def going_on():
            ranks = self.ranks().values()
            return all(each["time"] > struck + 0.05 and each["ranks"] <= len(ranks) for each in ranks)

        self.wait_for(going_on, "training to go on")
        return time.time() - struck

    def _starting(self):
        running = {pid for host in self._lan.hosts for pid, line in host.processes().items() if "remote.worker" in line}
        return sorted(running - self.ranks().keys() - self._struck)

    def _signal(self, pid, number):
        self._struck.add(pid)
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    def _add_node(self):
        if not self._has_extra_node:
            self.extra_node.enter_context(self._node(self._lan.hosts[3]))
            self._has_extra_node = True


class Usage(NamedTuple):
    amounts: dict[str, float]
    threads: Counter[str]


def thread_names(pid):
    names = Counter()
    for path in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            names[(path / "comm").read_text().strip()] += 1
    return names


def usage(pid, folder):
    """The least over a few seconds, since a checkpoint or a call of Ray takes more for a moment."""
    process, seen, threads = psutil.Process(pid), [], []
    for _ in range(15):
        now = {"MB resident": process.memory_info().rss / 2**20, "open files": process.num_fds()}
        threads.append(thread_names(pid))
        seen.append(now | {"threads": threads[-1].total()} | json.loads(Path(folder, f"{pid}.heap").read_text()))
        time.sleep(0.2)
    return Usage({what: min(each[what] for each in seen) for what in seen[0]}, min(threads, key=Counter.total))


@contextmanager
def joined(code, host):
    with host.start(HETERO, "join", code) as program:
        program.wait_for("connected to")
        yield
        program.process.terminate()
        program.finish(60)


def start_nodes(stack, lan, on_ray):
    """Return the driver on the first of three nodes, and a function that makes one more."""
    if on_ray:
        environment = stack.enter_context(rays.running(lan, cpus=(1, 1, 1)))
        return Console(stack, lan, lan.hosts[0], environment), partial(rays.node, environment=environment)
    driver = Console(stack, lan, lan.hosts[0], runner=(HETERO, "launch", "--share"))
    node = partial(joined, re.search(r"hetero join (\w+)", driver.program.output)[1])
    for host in lan.hosts[1:3]:
        stack.enter_context(node(host))
    return driver, node


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=300)
    parser.add_argument("--ray", action="store_true", help="Use Ray, and not `hetero launch --share`.")
    parser.add_argument("--sharding", choices=["none", "optimizer"], default="optimizer")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not can_make_namespaces():
        sys.exit("This benchmark needs iproute2 and the right to make network and mount namespaces.")
    with Lan() as lan, ExitStack() as stack:
        (driver, node), folder = start_nodes(stack, lan, args.ray), str(lan.folder)
        stack.callback(lambda: Path("soak.log").write_text(driver.program.output) if sys.exception() else None)
        fit = ThreadPoolExecutor(1).submit(driver.run, lambda: train(folder, -1, args.ray, args.sharding), 4 * 3600)
        chaos = Chaos(lan, node, fit, args.seed, hurries=args.sharding == "none")
        stack.push(chaos.extra_node)
        stretch, readings = args.events // (STRETCHES + 2), []
        for count in [args.events - STRETCHES * stretch] + [stretch] * STRETCHES:
            for _ in range(count):
                chaos.strike()
            chaos.settle()
            if chaos.spared and chaos.spared not in chaos.ranks():
                print("The fit has restarted from a checkpoint, so the readings of growth start again.")
                chaos.spared, readings = None, []
            # From here one worker is spared, to see whether it grows. Rank 0 keeps its number, and so its work.
            chaos.spared = chaos.spared or next(pid for pid, status in chaos.ranks().items() if status["rank"] == 0)
            readings.append(
                {"driver": usage(driver.program.process.pid, folder), "worker": usage(chaos.spared, folder)}
            )
        Path(folder, "stop").touch()
        weights, epochs, steps = fit.result(HANG)
        joins = driver.output.count("is joining")
    expected, _, expected_steps = train(epochs=epochs)
    error = max((weights[name] - expected[name]).abs().max().item() for name in expected)
    print(f"{steps} steps through {dict(chaos.counts)}; {joins} workers joined.")
    for kind, delays in chaos.delays.items():
        print(f"From a {kind} to the end of the next step: {median(delays):.1f} s, at most {max(delays):.1f}.")
    print(f"The weights differ from the reference's by {error:.1e}.")
    is_flat = len(readings) > STRETCHES
    for name, first in readings[0].items() if readings[1:] else ():
        for what in first.amounts:
            growth = [new[name].amounts[what] - old[name].amounts[what] for old, new in pairwise(readings)]
            print(f"The {name}'s {what} grew by", ", ".join(f"{amount:.4g}" for amount in growth))
            # Files and threads have no cache to fill.
            is_flat &= median(growth) <= LEEWAY[what] if LEEWAY[what] else sum(growth) <= 0
        if gained := readings[-1][name].threads - first.threads:
            print(f"The {name}'s new threads, by name: {dict(gained)}")
    met = steps == expected_steps and error < TOLERANCE and is_flat and max(chaos.delays["kill"]) <= AFTER_KILL
    print(f"Targets: {'met' if met else 'MISSED'}.")
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
