"""How memory and time grow with the model, the data, the steps and the ranks.

Needs Linux, two cores and an otherwise idle machine. docs/performance.md explains the method.
"""

import argparse
import random
import sys
import time
from contextlib import ExitStack
from functools import partial
from statistics import median

from harness import HERE, Targets, interleaved, ratios, speed, spread, together, two_cores

sys.path.append(str(HERE.parent / "tests"))
from support.simulation import Simulation, best_time, cpu, gpu, step_time

CORES = two_cores()
FLAT = 1.05
INDEX_BYTES = 48  # torch's RandomSampler holds an int64, and a Python int with its place in a list.
SLACK = 4  # MB by which peaks differ between equal runs.
# A fast GPU, an old one, a laptop's and a CPU, in ms.
KINDS = [gpu(0.5, full_at=64, fixed=5), gpu(1.5, full_at=24, fixed=8), gpu(4, full_at=8, fixed=12), cpu(20, fixed=25)]


def fresh(name, strategy, workload, **order):
    """In new processes, since a peak never falls."""
    with ExitStack() as stack:
        results = together(stack, strategy, CORES).run(workload, all_ranks=True, **order)
    return {f"{name} MB": max(each["peak bytes"] for each in results) / 1e6, name: speed(results[0], 5)}


def memory(targets, args):
    cases = [partial(fresh, name, name, "100M MLP", steps=16) for name in ("hetero", "ddp")]
    rounds = interleaved(cases, args.rounds, "100M parameters")
    targets.check("Peak memory of a rank: times ddp", ratios(rounds, "hetero MB", "ddp MB"), ".2f", most=1)
    print(f"Its speed is {spread(ratios(rounds, 'hetero', 'ddp'), '.2f')} times ddp.")


def samples(targets, args):
    counts = {"1M": 1_000_000, "10M": 10_000_000}
    peaks = {}
    for name, count in counts.items():
        peaks |= fresh(name, "hetero", "tiny MLP", samples=count, steps=300)
    most = 9 * INDEX_BYTES + SLACK
    targets.check("Ten times the samples: MB more", [peaks["10M MB"] - peaks["1M MB"]], ".0f", most=most)
    with ExitStack() as stack:
        ranks = together(stack, "hetero", CORES)

        def case(name):
            return {name: speed(ranks.run("tiny MLP", samples=counts[name], steps=600, all_ranks=True)[0], 5)}

        rounds = interleaved([partial(case, name) for name in counts], 4 * args.rounds, "samples")
    targets.check("Ten times the samples: time a step", ratios(rounds, "1M", "10M"), ".2f", most=FLAT)


def steps(targets, args):
    counts = {"short": 1000, "long": 10_000}
    cases = [partial(fresh, name, "hetero", "tiny MLP", samples=1_000_000, steps=n) for name, n in counts.items()]
    rounds = interleaved(cases, args.rounds, "steps")
    targets.check("Ten times the steps: time a step", ratios(rounds, "short", "long"), ".2f", most=FLAT)
    targets.check("Ten times the steps: MB more", (e["long MB"] - e["short MB"] for e in rounds), ".0f", most=SLACK)


def planner(targets, args):
    from lightning_hetero.balance.planner import best_split

    def plan(seed):
        rng = random.Random(seed)
        simulation = Simulation([rng.choice(KINDS) for _ in range(1024)], 1024 * 128, noise=0.05, seed=seed).run(10)
        while simulation.balancer.costs() is None:
            simulation.run(1)
        started = time.perf_counter()
        costs = simulation.balancer.costs()
        built = time.perf_counter()
        best_split(costs, 1024 * 128)
        planned = time.perf_counter()
        simulation.run(1)
        return 1e3 * (planned - built), 1e3 * (built - started), 1e3 * (time.perf_counter() - planned)

    plans, curves, steps = zip(*map(plan, range(9)), strict=True)
    targets.check("A plan for 1,024 ranks: ms", plans, ".1f", most=10)
    print(f"Their curves take {median(curves):.0f} ms to build, and a whole review {median(steps):.0f} ms.")


def projection(targets, args):
    """Simulated: equal numbers of four kinds of rank, with 5% noise and a link that keeps up."""
    print("| ranks | of the best fixed split | times an equal split |")
    for count in (8, 64, 1024):
        costs, total = KINDS * (count // 4), 128 * count
        simulation = Simulation(costs, total, noise=0.05).run(40)
        seconds = step_time(costs, simulation.balancer.sizes)
        noisy = median(max(simulation.timings()) for _ in range(101))
        best, equal = best_time(costs, total), step_time(costs, [128] * count)
        print(f"| {count} | {best / seconds:.0%}, and {best / noisy:.0%} with the noise | {equal / seconds:.1f} |")


def main():
    parts = {each.__name__: each for each in (memory, samples, steps, planner, projection)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with Targets() as targets:
        for name in args.only:
            parts[name](targets, args)


if __name__ == "__main__":
    main()
