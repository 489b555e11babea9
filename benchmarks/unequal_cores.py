"""Compare "hetero" with "ddp" and with the limit, on one free core and one that is about 3 times slower.

Needs Linux, two cores and an otherwise idle machine. docs/performance.md explains the method.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing.connection import Listener
from pathlib import Path
from statistics import median

WORKLOADS = ("conv net", "transformer")
WARM_UP = 12  # Steps. The balancer starts each round from an equal split.
TIMED = {"hetero": 50, "ddp": 25}
ALONE_SECONDS = 10
OVER_DDP = 1.6


def start(stack, *command, **options):
    # In this session on purpose: a new one would get its own share of the core from the scheduler.
    process = subprocess.Popen([sys.executable, *map(str, command)], **options)
    stack.callback(process.wait)
    stack.callback(process.terminate)
    return process


def contestant(stack, strategy, cores):
    """A connection to each of its ranks."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    listener = stack.enter_context(Listener(f"{folder}/socket"))
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    worker = Path(__file__).resolve().with_name("worker.py")
    process = start(stack, worker, listener.address, strategy, *cores, env=environment, stdout=subprocess.DEVNULL)
    ranks = [stack.enter_context(listener.accept()) for _ in cores]
    stack.callback(process.wait, 60)
    for rank in ranks:
        stack.callback(rank.send, None)
    return ranks


def ask(ranks, *order):
    for rank in ranks:
        rank.send(order)
    return [rank.recv() for rank in ranks]


def rate(samples, ends):
    return samples * (len(ends) - 1) / (ends[-1] - ends[0])


def measure(case, ranks, workload):
    if case != "alone":
        samples, ends, split = ask(ranks, workload, WARM_UP + TIMED[case])[0]
        speed = rate(samples, ends[WARM_UP - 1 :])
        return {case: speed} | ({"split": split, "step": samples / speed} if split else {})
    fast, slow = (rate(samples, ends[2:]) for samples, ends, _ in ask(ranks, workload, 400, ALONE_SECONDS))
    return {"fast core alone": fast, "slow core alone": slow, "limit": fast + slow}


def spread(values, form):
    values = list(values)
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report(workload, rounds):
    """Print a workload's table, and say whether it meets the targets."""
    print(f"\n{workload}: median of {len(rounds)} rounds (least to most)\n")
    print("| case | samples/s | of the limit | times ddp |\n| --- | --- | --- | --- |")
    for case in ("ddp", "fast core alone", "hetero", "limit"):
        of_limit = spread((each[case] / each["limit"] for each in rounds), ".0%")
        over_ddp = spread((each[case] / each["ddp"] for each in rounds), ".2f")
        print(f"| {case} | {median(each[case] for each in rounds):.0f} | {of_limit} | {over_ddp} |")
    over_ddp = median(each["hetero"] / each["ddp"] for each in rounds)
    over_fast = median(each["hetero"] / each["fast core alone"] for each in rounds)
    gap = median(each["fast core alone"] / each["slow core alone"] for each in rounds)
    met = over_ddp >= OVER_DDP and over_fast > 1
    step = median(each["step"] for each in rounds)
    print(f"\nThe slow core is {gap:.1f} times slower. A hetero step takes {step * 1e3:.0f} ms.")
    print(f"hetero is {over_ddp:.2f} times ddp and {over_fast:.2f} times the fast core alone.")
    print(f"Target, {OVER_DDP} times ddp and faster than the fast core alone: {'met' if met else 'MISSED'}.")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        sys.exit("This benchmark pins a process to each of two cores, so it needs Linux and two cores.")
    fast, slow = sorted(os.sched_getaffinity(0))[-2:]

    results = {workload: [] for workload in WORKLOADS}
    with ExitStack() as stack:
        cases = {
            "hetero": contestant(stack, "hetero", [fast, slow]),
            "ddp": contestant(stack, "ddp", [fast, slow]),
            # One rank of "hetero" has its allocator setting, which makes for the higher limit.
            "alone": contestant(stack, "hetero", [fast]) + contestant(stack, "hetero", [slow]),
        }
        for _ in range(2):
            os.sched_setaffinity(start(stack, "-c", "while True: pass").pid, {slow})
        for number in range(args.rounds):
            for workload in WORKLOADS:
                result, names = {}, list(cases)
                for case in names[number % 3 :] + names[: number % 3]:
                    result |= measure(case, cases[case], workload)
                results[workload].append(result)
                speeds = ", ".join(f"{case} {result[case]:.0f}" for case in ("hetero", "ddp", "limit"))
                print(f"round {number + 1}, {workload}: {speeds} samples/s; split {result['split']}", flush=True)
    met = [report(workload, rounds) for workload, rounds in results.items()]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
