"""Simulated ranks with known cost curves, to drive the balancer without a clock."""

import random
from functools import cache

from lightning_hetero.balance.balancer import Balancer


def cpu(per_sample, fixed=0.0):
    return lambda size: fixed + per_sample * size


def gpu(per_sample, full_at, fixed=0.0):
    """Flat until the device is full, and linear from there."""
    return lambda size: fixed + per_sample * max(size, full_at)


def slowed(cost, factor):
    return lambda size: factor * cost(size)


def random_costs(rng, ranks, per_rank):
    """A mix of CPU- and GPU-shaped ranks, up to 100 times apart.

    Fixed costs stay below the ideal step time. Otherwise one rank's floor would decide the step,
    and any split would do.
    """
    per_samples = [10 ** rng.uniform(-2, 0) for _ in range(ranks)]
    ideal = ranks * per_rank / sum(1 / per_sample for per_sample in per_samples)
    return [
        cpu(per_sample, fixed=ideal * rng.uniform(0, 0.3))
        if rng.random() < 0.5
        else gpu(per_sample, full_at=ideal * rng.uniform(0.1, 1) / per_sample, fixed=ideal * rng.uniform(0, 0.1))
        for per_sample in per_samples
    ]


def step_time(costs, sizes):
    return max(cost(max(size, 1)) for cost, size in zip(costs, sizes, strict=True))


def best_time(costs, total):
    """The best fixed split's step time, by bisection on the true curves."""

    def capacity(cost, deadline):
        low, high = 0, total
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if cost(middle) <= deadline else (low, middle - 1)
        return low

    early, late = max(cost(1) for cost in costs), max(cost(total) for cost in costs)
    for _ in range(30):
        deadline = (early + late) / 2
        if sum(capacity(cost, deadline) for cost in costs) >= total:
            late = deadline
        else:
            early = deadline
    return late


class Simulation:
    """Steps a balancer. The first step of each plan takes five times as long, as warm-up."""

    def __init__(self, costs, total, noise=0.0, seed=0):
        self.costs, self.noise = list(costs), noise
        self.balancer = Balancer(total, [1] * len(costs))
        self.rng = random.Random(seed)
        self.changes = 0
        self._previous = None

    def run(self, steps):
        balancer = self.balancer
        for _ in range(steps):
            sizes = balancer.sizes
            warm_up = 5 if sizes != self._previous else 1
            self._previous = sizes
            balancer.advance([warm_up * seconds for seconds in self.timings()], balancer.step + 1)
            self.changes += balancer.sizes != sizes
        return self

    def timings(self):
        sizes = zip(self.costs, self.balancer.sizes, strict=True)
        return [cost(max(size, 1)) * self.rng.lognormvariate(0, self.noise) for cost, size in sizes]

    def excess(self):
        """How much longer a step takes than under the best fixed split, as a fraction."""
        return step_time(self.costs, self.balancer.sizes) / best_time(self.costs, self.balancer.total) - 1


class MovingLoad:
    """Two equal ranks, of which one is 3 times slower. The load changes sides every ``period``, at any point of a step.

    As on a virtual machine, each rank also flits between two speeds that are a quarter apart.
    """

    def __init__(self, cost, total, period, seed):
        self.cost, self.period, self.rng = cost, period, random.Random(seed)
        self.balancer = Balancer(total, [1, 1])
        self.now = self.rng.uniform(0, 2 * period)
        self._paces = [1.0, 1.0]
        self._best = cache(lambda *factors: best_time([slowed(cost, each) for each in factors], total))

    def efficiency(self, steps):
        """Its speed, as a fraction of that under the best split for each moment."""
        spent = least = 0.0
        for _ in range(steps):
            self._paces = [2.25 - pace if self.rng.random() < 0.1 else pace for pace in self._paces]
            seconds = [self._finish(rank, size) for rank, size in enumerate(self.balancer.sizes)]
            loaded = self._loaded(self.now)
            least += self._best(3 * self._paces[loaded], self._paces[1 - loaded])
            spent += max(seconds)
            self.now += max(seconds)
            self.balancer.advance(seconds, 0)
        return least / spent

    def _loaded(self, moment):
        return int(moment // self.period) % 2

    def _finish(self, rank, size):
        work = self.cost(size) * self._paces[rank] * self.rng.lognormvariate(0, 0.03)
        left = self.period - self.now % self.period
        now, then = (3, 1) if self._loaded(self.now) == rank else (1, 3)
        return work * now if work * now <= left else left + (work - left / now) * then
