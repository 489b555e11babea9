"""The job of examples/lora.py with one core 3 times slower: batch_size=1, and windows of 32 rows.

Needs Linux, two cores, the right to make namespaces, and an otherwise idle machine. docs/performance.md explains
the method.
"""

import argparse
import os
import sys
from contextlib import ExitStack
from functools import partial

import torch
from harness import Targets, hogs, interleaved, ratios, speed, spread, together
from links import CORES, across, can_make_namespaces, delayed
from workloads import lora

WINDOW, WARM_UP, TIMED = 32, 4, 3
LATENCY = 0.02


def measure(targets, stack, rounds, latency):
    if latency:
        # The hosts have no route out, so the model is fetched for them.
        lora(1)
        os.environ["HF_HUB_OFFLINE"] = "1"
        lan = delayed(stack, LATENCY)
        hetero, plain = across(stack, lan, "hetero", 29500), across(stack, lan, "ddp", 29600)
    else:
        hetero, plain = together(stack, "hetero", CORES), together(stack, "tuned ddp", CORES)
    alone, trained = together(stack, "hetero", CORES[:1]), {}
    hogs(stack, CORES[1])

    def case(name, ranks, size):
        order = {"samples": WINDOW * (WARM_UP + TIMED), "accumulate_grad_batches": WINDOW // size}
        result = ranks.run("LoRA", WARM_UP + TIMED, **order)[0]
        trained[name] = torch.tensor(result["moved"])
        return {name: speed(result, WARM_UP * WINDOW // size)} | (
            {"slow share": result["split"][1]} if ranks is hetero else {}
        )

    cases = [partial(case, "hetero", hetero, 2), partial(case, "ddp", plain, 2), partial(case, "alone", alone, 1)]
    results, where = interleaved(cases, rounds, "rows a second"), f", {1000 * LATENCY:.0f} ms each way" * latency
    for other, target in (("ddp", 1.7), ("alone", 1.15)):
        if latency:
            print(f"| LoRA{where}: times {other} | {spread(ratios(results, 'hetero', other), '.2f')} | |")
        else:
            targets.check(f"LoRA: times {other}", ratios(results, "hetero", other), ".2f", target)
        off = (trained["hetero"] - trained[other]).norm() / trained[other].norm()
        targets.check(f"LoRA{where}: distance from the weights of {other}", [off.item()], ".0e", most=1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["local", "latency"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.only != "local" and not can_make_namespaces():
        sys.exit("This benchmark needs iproute2 and the right to make network and mount namespaces.")
    with Targets() as targets:
        for name in [args.only] if args.only else ["local", "latency"]:
            with ExitStack() as stack:
                measure(targets, stack, args.rounds, name == "latency")


if __name__ == "__main__":
    main()
