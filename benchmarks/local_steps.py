"""Local steps: their speed over a slow link, the loss that they reach, and the outer optimizer's settings.

Needs Linux, two cores, the right to make namespaces, and an otherwise idle machine. docs/performance.md explains
the method.
"""

import argparse
import math
import multiprocessing
import sys
from contextlib import ExitStack
from functools import partial
from itertools import count, pairwise, product
from statistics import fmean

import torch
from harness import Targets, apart, hogs, interleaved, ratios, speed, spread, together
from links import CORES, across, can_make_namespaces, delayed, shape
from workloads import WORKLOADS

from lightning_hetero.parallel.local.outer import DECAY, GAIN
from support.local import Simulation

LATENCY, BITS = 0.02, 20e6
VALIDATE_EVERY = 300
AUTO = {"local_steps": "auto"}
SHORT_RUN, MEDIUM_RUN, LONG_RUN = (32, 20), (12, 100), (12, 1000)  # The steps in a round of training, and the rounds.


def seconds_until(scores, goal):
    """Interpolate between the two validations around the ``goal``."""
    for (before, above), (after, below) in pairwise(scores):
        if above > goal >= below:
            return before + (after - before) * (above - goal) / (above - below)
    return scores[0][0] if scores[0][1] <= goal else math.inf


def link(targets, stack, args):
    lan = delayed(stack, LATENCY)
    hetero, plain, alone = across(stack, lan, "hetero", 29500), across(stack, lan, "ddp", 29600), apart(stack, CORES)
    fast = together(stack, "hetero", CORES[:1])
    half = args.batch // 2
    shape(lan, BITS)
    hogs(stack, CORES[1])

    def limit():
        results = alone.run("text decoder", steps=400, seconds=6, batch=args.batch)
        return {"fast core alone": speed(results[0], 2), "limit": sum(speed(each, 2) for each in results)}

    def timing(name, ranks, warm_up, steps, **order):
        return {
            name: speed(ranks.run("text decoder", warm_up + steps, all_ranks=True, batch=half, **order)[0], warm_up)
        }

    def local():
        """The cores' speed drifts within a minute, so the limit is measured on both sides of the run."""
        before, result, after = limit(), hetero.run("text decoder", 200, batch=half, hetero=AUTO)[0], limit()
        return {"local steps": speed(result, 44)} | {name: (before[name] + after[name]) / 2 for name in before}

    def to_goal():
        order = {
            "val_check_interval": VALIDATE_EVERY,
            "seed": next(seeds),
            "samples": args.batch * (args.goal_step + VALIDATE_EVERY),
        }
        seconds, goal = fast.run("text decoder", args.goal_step, batch=args.batch, **order)[0]["scores"][-1]
        scores = hetero.run("text decoder", args.goal_step + VALIDATE_EVERY, batch=half, hetero=AUTO, **order)[0][
            "scores"
        ]
        print("Seconds and losses with local steps:", [(round(each, 1), round(loss, 4)) for each, loss in scores])
        return {"goal": goal, "seconds, alone": seconds, "seconds, local steps": seconds_until(scores, goal)}

    cases = [local, partial(timing, "ddp", plain, 2, 5)]
    cases += [partial(timing, "powersgd", hetero, 10, 15, hetero={"compression": "powersgd"})]
    rounds = interleaved(cases, args.rounds, "samples a second")
    targets.check("Local steps: of the limit", ratios(rounds, "local steps", "limit"), ".0%", 0.85)
    for other in ("fast core alone", "powersgd", "ddp"):
        print(f"{other}: {spread(ratios(rounds, other, 'limit'), '.0%')} of the limit.")
    if not args.goal_step:
        return
    seeds = count()
    gains = ratios(interleaved([to_goal], args.rounds, "seconds"), "seconds, alone", "seconds, local steps")
    targets.check("Time to a validation loss: times as fast as the fast core alone", gains, ".2f", 1)


def quality(targets, stack, args):
    ranks = together(stack, "hetero", CORES)

    def final_loss(workload, seed, length):
        order = {"hetero": {"shares": [3, 1], "local_steps": length}, "val_check_interval": 1.0, "seed": seed}
        return ranks.run(workload, math.prod(MEDIUM_RUN), **order)[0]["scores"][-1][1]

    for workload in ("noisy digits", "small text decoder"):
        losses = [[final_loss(workload, seed, length) for length in (1, MEDIUM_RUN[0])] for seed in range(3)]
        print(f"{workload}, exact and local:", losses)
        excess = [local / exact - 1 for exact, local in losses]
        targets.check(f"{workload}: final loss above exact training's", excess, ".2%", most=0.01)


def simulate(workload, length, rounds, seed, settings):
    """Return the final loss of two replicas, at a split of 3 to 1. With no ``settings``, training is exact."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    (build, batch), steps = WORKLOADS[workload], length * rounds
    model, data, held_out = build(2 * batch * steps)

    def configure(replica):
        optimizer = replica.make_optimizer(replica.parameters(), lr=replica.rate)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    sizes = [3 * batch // 2, batch // 2] if settings else [2 * batch]
    simulation = Simulation(model, configure, len(sizes), length, *settings or (0.0, 0.0))
    for rows in torch.arange(len(data)).view(steps, -1):
        simulation.step([lambda own, each=each: (own.loss(data[each]), len(each)) for each in rows.split(sizes)])
    with torch.no_grad():
        return simulation.average().loss(held_out[:]).item()


def outer(targets, stack, args):
    grid = [
        (0.0, 0.0, True, 1),
        (DECAY, GAIN, True, 1),
        (0.3, 0.3, True, 1),
        (0.9, 0.9, True, 0.7),
        (DECAY, GAIN, False, 1),
    ]
    runs = [("noisy digits", *SHORT_RUN, 3), ("small text decoder", *SHORT_RUN, 3), ("tiny text decoder", *LONG_RUN, 1)]
    pool = stack.enter_context(multiprocessing.get_context("spawn").Pool(2))
    for workload, length, rounds, seeds in runs:
        cases = list(product([None, *grid], range(seeds)))
        found = pool.starmap(simulate, [(workload, length, rounds, seed, each) for each, seed in cases], 1)
        losses = dict(zip(cases, found, strict=True))
        print(f"{workload}, {rounds} rounds of {length} steps: exact {fmean(found[:seeds]):.4f}")
        for each in grid:
            excess = [losses[each, seed] / losses[None, seed] - 1 for seed in range(seeds)]
            print("  decay {}, gain {}, overlapped {}, rate {}:".format(*each), spread(excess, "+.2%"), flush=True)


def main():
    parts = {each.__name__: each for each in (link, quality, outer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, default=64, help="The global batch on the slow link.")
    parser.add_argument(
        "--goal-step", type=int, default=600, help="The fast core's loss at this step is the goal, or 0."
    )
    args = parser.parse_args()
    if not can_make_namespaces():
        sys.exit("This benchmark needs iproute2 and the right to make network and mount namespaces.")
    with Targets() as targets:
        for name in args.only:
            with ExitStack() as stack:
                parts[name](targets, stack, args)


if __name__ == "__main__":
    main()
