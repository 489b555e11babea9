"""Speed where a rank is of little or no use, against the best subset of the devices on the same global batch.

Needs Linux, two cores, the right to make namespaces, and an otherwise idle machine. docs/performance.md explains
the method.
"""

import argparse
import os
import sys
from contextlib import ExitStack
from statistics import median

from harness import Targets, hogs, interleaved, ratios, speed, spread, start, together, two_cores
from links import Lan, across, can_make_namespaces, shape

CORES = two_cores()
TARGET = 0.98


def compare(targets, label, hetero, alone, workload, batch, steps, rounds, **order):
    """Time the second half of a fit, with both ranks and on the fast core alone. Later steps can be slower ones."""

    def later_speed(result):
        return speed(result | {"ends": result["ends"][-(steps // 2) :]}, 1)

    def both():
        # A rank that has sat out lacks the times of those steps.
        result = max(hetero.run(workload, steps, **order), key=lambda each: len(each["ends"]))
        return {"hetero": later_speed(result), "seconds": result["seconds"], "ranks": sum(map(bool, result["split"]))}

    def one():
        settings = {"global_batch_size": 2 * batch}
        result = alone.run(workload, steps, samples=2 * steps * batch, hetero=settings, **order)[0]
        return {"alone": later_speed(result | {"batch": 2 * batch})}

    results = interleaved([both, one], rounds, label)
    targets.check(f"{label}: times the fast core alone", ratios(results, "hetero", "alone"), ".2f", TARGET)
    lost = [each["seconds"] - 2 * batch * steps / each["hetero"] for each in results]
    print(f"It ends on {median(each['ranks'] for each in results):.0f} rank(s).", end=" ")
    print(f"Starting, deciding and handing the result back take {spread(lost, '.1f')} s.")


def large(targets, stack, alone, rounds, optimizer="default"):
    hetero = together(stack, "hetero", CORES)
    hogs(stack, CORES[1])
    label = f"33M MLP with {optimizer} AdamW, one core 3 times slower"
    compare(targets, label, hetero, alone, "33M MLP", 128, 64, rounds, optimizer=optimizer)


def fused(targets, stack, alone, rounds):
    large(targets, stack, alone, rounds, "fused")


def link(targets, stack, alone, rounds):
    lan = stack.enter_context(Lan())
    hetero = across(stack, lan, "hetero", 29500)
    shape(lan, 100e6)
    compare(targets, "100 Mbit/s", hetero, alone, "digits MLP", 32, 300, rounds)


def slow(targets, stack, alone, rounds, slow_rank=1):
    hetero = together(stack, "hetero", CORES[:: 1 if slow_rank else -1])
    for _ in range(19):
        os.sched_setaffinity(start(stack, sys.executable, "-c", "while True: pass").pid, {CORES[1]})
    label = f"Rank {slow_rank} is 20 times slower"
    compare(targets, label, hetero, alone, "small conv net", 64, 400, rounds)


def first(targets, stack, alone, rounds):
    slow(targets, stack, alone, rounds, slow_rank=0)


def tiny(targets, stack, alone, rounds):
    compare(targets, "Tiny MLP, equal cores", together(stack, "hetero", CORES), alone, "tiny MLP", 32, 8000, rounds)


def main():
    parts = {each.__name__: each for each in (large, fused, link, slow, first, tiny)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not can_make_namespaces():
        sys.exit("This benchmark needs iproute2 and the right to make network and mount namespaces.")
    with Targets() as targets:
        alone = together(targets, "hetero", CORES[:1])
        for name in args.only:
            with ExitStack() as stack:
                parts[name](targets, stack, alone, args.rounds)


if __name__ == "__main__":
    main()
