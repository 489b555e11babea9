"""What sharding the optimizer does to a rank's memory, and to the speed of two unequal cores.

Needs Linux, two cores and an otherwise idle machine. docs/performance.md explains the method.
"""

import argparse
from contextlib import ExitStack
from functools import partial

import psutil
from harness import Targets, hogs, interleaved, ratios, speed, spread, together, two_cores

CORES = two_cores()
WEIGHTS = 404e6  # Bytes, of the MLP with 100M parameters.
ALLOWED = 2.55 * WEIGHTS  # Enough for the weights and their gradients, and for none of AdamW's state.


def second_rank(ranks):
    children = psutil.Process(ranks.processes[0].pid).children(recursive=True)
    return next(each for each in children if each.environ().get("LOCAL_RANK") == "1")


def memory(targets, args):
    def case(name, strategy, **order):
        """In new processes, since a peak never falls."""
        with ExitStack() as stack:
            ranks = together(stack, strategy, CORES)
            if strategy == "hetero":
                order["hetero"] = {"max_memory": [None, second_rank(ranks).memory_info().rss + ALLOWED]}
            results = ranks.run("100M MLP", steps=10, **order)
        return {name: speed(results[0], 3)} | {f"{name} MB {n}": e["peak bytes"] / 1e6 for n, e in enumerate(results)}

    cases = [partial(case, "hetero", "hetero"), partial(case, "ddp", "ddp"), partial(case, "FSDP2", "FSDP2")]
    rounds = interleaved([*cases, partial(case, "ZeRO", "ddp", optimizer="ZeRO")], args.rounds, "100M parameters")
    owns_nothing = ratios(rounds, "hetero MB 1", "ddp MB 1")
    targets.check("Peak memory of a rank that owns nothing: times ddp", owns_nothing, ".2f", most=0.5)
    print(f"That of the rank that owns everything: {spread(ratios(rounds, 'hetero MB 0', 'ddp MB 0'), '.2f')}")
    for name in ("ZeRO", "FSDP2"):
        print(f"That of a rank under {name}: {spread(ratios(rounds, f'{name} MB 1', 'ddp MB 1'), '.2f')}")
    for name in ("hetero", "ZeRO", "FSDP2"):
        print(f"The speed of {name}: {spread(ratios(rounds, name, 'ddp'), '.2f')} times ddp")


def limit(targets, args):
    """With default settings, and the kernel refusing the second rank more memory."""

    def finishes(strategy):
        with ExitStack() as stack:
            rank = second_rank(ranks := together(stack, strategy, CORES))
            rank.rlimit(psutil.RLIMIT_DATA, [int(rank.memory_info().data + ALLOWED)] * 2)
            try:
                return len(ranks.run("100M MLP", steps=5)) == 2
            except (EOFError, ConnectionError):
                return False

    targets.check("Runs that finish under the limit: hetero", [finishes("hetero")], "d", 1)
    targets.check("Runs that finish under the limit: ddp", [finishes("ddp")], "d", most=0)


def unequal(targets, args):
    with ExitStack() as stack:
        hetero, plain = together(stack, "hetero", CORES), together(stack, "tuned ddp", CORES)
        fast, fsdp = together(stack, "hetero", CORES[:1]), together(stack, "FSDP2", CORES)
        hogs(stack, CORES[1])

        def case(name, ranks, warm_up, **order):
            return {name: speed(ranks.run("33M MLP", steps=warm_up + 8, all_ranks=True, **order)[0], warm_up)}

        cases = [
            partial(case, "whole", hetero, 12, optimizer="default", hetero={"sharding": "none"}),
            partial(case, "sharded", hetero, 12, optimizer="default", hetero={"sharding": "optimizer"}),
            partial(case, "ZeRO", plain, 2, optimizer="ZeRO"),
            partial(case, "FSDP2", fsdp, 2),
            partial(case, "fast core", fast, 2, optimizer="default", batch=256),
            partial(case, "fast core, fused", fast, 2, batch=256),
        ]
        rounds = interleaved(cases, args.rounds, "33M parameters")
    for name in ("ZeRO", "FSDP2", "fast core, fused"):
        print(f"{name}: {spread(ratios(rounds, name, 'fast core'), '.2f')} times the fast core")
    for name in ("whole", "sharded"):
        targets.check(f"{name}: times the fast core", ratios(rounds, name, "fast core"), ".2f", 0.98)


def main():
    parts = {each.__name__: each for each in (memory, limit, unequal)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with Targets() as targets:
        for name in args.only:
            parts[name](targets, args)


if __name__ == "__main__":
    main()
