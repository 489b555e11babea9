"""Simulated ranks with known cost curves, to drive the balancer without a clock."""

import random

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
