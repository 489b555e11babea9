"""Whether ranks should claim the last samples of a step as they go. The strategy does not, and this has no target.

It is a bare loop: no Lightning, no loader, and shared memory for the claims and the sum.
Needs Linux, two cores and an otherwise idle machine. docs/performance.md explains the method.
"""

import argparse
import multiprocessing
import os
import time
from contextlib import ExitStack
from functools import partial

import torch
from harness import hogs, interleaved, keep_moving, ratios, spread, two_cores
from workloads import WORKLOADS

from lightning_hetero.devices.cpu import keep_freed_memory

CORES = two_cores()
FORK = multiprocessing.get_context("fork")
WARM_UP = 3  # Steps.


class Pair:
    """Two ranks, forked from this object. Shared values have a copy for even steps and one for odd."""

    def __init__(self, workload, seconds):
        build, self.batch = WORKLOADS[workload]
        self.total, self.seconds = 2 * self.batch, seconds
        self.model, self.data = build(self.total)
        self.weights = list(self.model.parameters())
        self.gradients = torch.zeros(2, 2, sum(each.numel() for each in self.weights)).share_memory_()
        self.rates = torch.zeros(2, 2).share_memory_()
        self.claimed, self.last_step = FORK.Array("i", 2), FORK.RawValue("i")
        self.arrivals = [FORK.Semaphore(0), FORK.Semaphore(0)]
        self.share = 0.75  # Rank 0's.

    def serve(self, rank, driver):
        os.sched_setaffinity(0, {CORES[rank]})
        keep_freed_memory()
        self.rank, self.optimizer = rank, self.model.configure_optimizers()
        self.compute(self.batch)
        while True:
            pooled = driver.recv()
            driver.send(self.alone() if pooled is None else self.together(pooled) / 2)

    def alone(self):
        started, samples = time.monotonic(), 0
        while time.monotonic() - started < self.seconds:
            self.optimizer.zero_grad()
            self.compute(self.batch)
            self.optimizer.step()
            samples += self.batch
        return samples / (time.monotonic() - started)

    def together(self, pooled):
        self.claimed[:], self.last_step.value = [0, 0], -1
        self.meet()
        for step in range(WARM_UP):
            self.step(step, pooled)
        started = time.monotonic()
        while step != self.last_step.value:
            step += 1
            if self.rank == 0 and time.monotonic() - started > self.seconds:
                self.last_step.value = step
            self.step(step, pooled)
        return (step + 1 - WARM_UP) * self.total / (time.monotonic() - started)

    def step(self, number, pooled):
        turn, started = number % 2, time.monotonic()
        first = round(self.total * self.share)
        fixed = [max(1, round(size * (1 - pooled))) for size in (first, self.total - first)]
        self.optimizer.zero_grad()
        size, done = fixed[self.rank], 0
        while size > 0:
            self.compute(size)
            done += size
            size = self.claim(turn, self.total - sum(fixed))
        torch.cat([each.grad.flatten() for each in self.weights], out=self.gradients[turn, self.rank])
        self.rates[turn, self.rank] = done / (time.monotonic() - started)
        if self.rank == 0:
            self.claimed[1 - turn] = 0
        self.meet()
        summed = self.gradients[turn].sum(0).split([each.numel() for each in self.weights])
        for each, gradient in zip(self.weights, summed, strict=True):
            each.grad = gradient.view_as(each)
        self.optimizer.step()
        gap = (self.rates[turn, 0] / self.rates[turn].sum()).item() - self.share
        self.share += gap if number == 0 or abs(gap) > 0.2 else 0.3 * gap

    def claim(self, turn, pool):
        """Pieces shrink as the pool empties, and take either rank about as long."""
        share = 1 - self.share if self.rank else self.share
        with self.claimed.get_lock():
            rest = pool - self.claimed[turn]
            size = min(rest, max(1, round(share * max(0.6 * rest, self.total / 12))))
            self.claimed[turn] += size
        return size

    def compute(self, size):
        inputs, targets = self.data[:size]
        loss = torch.nn.functional.cross_entropy(self.model(inputs).flatten(0, -2), targets.flatten())
        (loss * size / self.total).backward()

    def meet(self):
        self.arrivals[1 - self.rank].release()
        self.arrivals[self.rank].acquire()


def start_pair(stack, workload, seconds):
    """The result gives samples a second, by name, with that fraction pooled or with ``None`` for each rank alone."""
    pair, ranks = Pair(workload, seconds), []
    for rank in range(2):
        ours, theirs = FORK.Pipe()
        (process := FORK.Process(target=pair.serve, args=[rank, theirs])).start()
        stack.callback(process.join)
        stack.callback(process.kill)
        theirs.close()
        ranks.append(ours)

    def run(name, pooled):
        for rank in ranks:
            rank.send(pooled)
        if not all(rank.poll(seconds + 60) for rank in ranks):
            raise SystemExit("A rank has hung.")
        return {name: sum(rank.recv() for rank in ranks)}

    return run


def compare(workload, fractions, rounds, moving=False):
    with ExitStack() as stack:
        run, busy = start_pair(stack, workload, 10 if moving else 3), hogs(stack, CORES[1])
        if moving:
            keep_moving(stack, busy, CORES)
        pools = {f"{fraction:.0%} pooled": fraction for fraction in fractions}
        label = f"{workload}, {'a changing' if moving else 'one'} slow core"
        cases = [partial(run, *each) for each in {"limit": None, "no pool": 0, **pools}.items()]
        results = interleaved(cases, rounds, label)
    print(f"| {label} | no pool: of the limit | {spread(ratios(results, 'no pool', 'limit'), '.0%')} |")
    for name in pools:
        print(f"| {label} | {name}: times no pool | {spread(ratios(results, name, 'no pool'), '.2f')} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16, help="The changing core runs half as many.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for workload in ("conv net", "transformer"):
        compare(workload, (0.15, 0.3), args.rounds)
    compare("conv net", (0.3, 0.67), max(args.rounds // 2, 1), moving=True)


if __name__ == "__main__":
    main()
