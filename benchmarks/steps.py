"""Speed with one slow core at several lengths of a step, in new processes, beside a hand-written loop.

Needs Linux, two cores and an otherwise idle machine. docs/performance.md explains the method.
"""

import argparse
from contextlib import ExitStack
from functools import partial

from harness import Targets, apart, hogs, interleaved, ratios, speed, spread, together, two_cores

CORES = two_cores()
WARM_UP = 12  # Steps. The balancer starts from an equal split.
SECONDS = 4
PERCENTS = (78, 84)  # The fast core's shares in the bare loop, of which the better counts.
# Each has its workload, its batch size for one rank, about how many seconds a step takes, and its target.
CASES = {
    "30": ("small conv net", 40, 0.03, None),
    "100": ("small conv net", 144, 0.1, 0.9),
    "300": ("small conv net", 432, 0.3, 0.9),
    "transformer": ("transformer", 32, 0.2, 0.95),
}


def compare(targets, name, alone, bare, rounds):
    workload, batch, step, target = CASES[name]
    steps = round(SECONDS / step)

    def fresh():
        order = {"workload": workload, "batch": batch, "steps": WARM_UP + steps}
        with ExitStack() as stack:
            result = together(stack, "hetero", CORES, order).first[0]
        return {"hetero": (rate := speed(result, WARM_UP)), "ms": 1000 * result["batch"] / rate}

    def limit():
        results = alone.run(workload, steps=400, batch=batch, seconds=SECONDS / 2, samples=100 * batch)
        fast, slow = (speed(each, 2) for each in results)
        return {"fast core": fast, "limit": fast + slow}

    def bare_loop(percent):
        return {f"{percent}%": speed(bare.run(workload, steps=2 + steps // 2, batch=batch, percent=percent)[0], 2)}

    results = interleaved([fresh, limit, *(partial(bare_loop, each) for each in PERCENTS)], rounds, name)
    what = f"{workload}, {spread((each['ms'] for each in results), '.0f')} ms a step: of the limit"
    if target:
        targets.check(what, ratios(results, "hetero", "limit"), ".0%", target)
    else:
        print(f"| {what} | {spread(ratios(results, 'hetero', 'limit'), '.0%')} |")
    for case in ("fast core", *(f"{each}%" for each in PERCENTS)):
        print(f"{case}: {spread(ratios(results, case, 'limit'), '.0%')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with Targets() as targets, ExitStack() as stack:
        alone, bare = apart(stack, CORES), together(stack, "bare", CORES)
        hogs(stack, CORES[1])
        for name in args.only:
            compare(targets, name, alone, bare, args.rounds)


if __name__ == "__main__":
    main()
