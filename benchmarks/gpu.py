"""Speed on one GPU: alone, with a CPU, and shared by two ranks of which one is slowed.

Needs a CUDA GPU on an otherwise idle machine, and under 10 minutes. docs/performance.md explains the method.
"""

import argparse
import os
import signal
import sys
import time
from contextlib import ExitStack

import psutil
import torch
from harness import HERE, Contestant, Targets, interleaved, ratios, spread

from lightning_hetero.control.processes import kill_descendants

MODELS = ("ResNet-50", "decoder")
PLANNED, LONGEST = 540, 585  # Seconds for the whole benchmark.
TARGET = 0.98
RANKS = {"plain": 1, "alone": 1, "shared hetero": 2, "shared ddp": 2, "with a CPU": 2}


def start(stack, name, device):
    # The strategy divides the cores between a GPU and a CPU, and gives the GPU two. So do the other cases.
    threads = ["-u", "OMP_NUM_THREADS"] if name == "with a CPU" else [f"OMP_NUM_THREADS={1 + (device == 'cuda')}"]
    command = ["env", *threads, sys.executable, HERE / "gpu_worker.py", name, device]
    return Contestant(stack, RANKS[name], lambda address: [[*command, address]])


def cases(quorum_request, workload, device, precision):
    def run(ranks, **order):
        return ranks.run(workload, -1, precision=precision, **order)[0]

    def case(name, **order):
        return lambda: {name: run(quorum_request[name], **order)["speed"]}

    def with_a_cpu():
        with ExitStack() as stack:
            # Where a CPU plays the GPU, the real CPU's part must be made slower.
            result = run(start(stack, "with a CPU", device), patience=20, delay=50 * sample * (device == "cpu"))
        return {"with a CPU": result["speed"], "seconds until alone": result["alone_after"]}

    sample = 1 / run(quorum_request["alone"])["speed"]
    shared = [case(name, parts=2, warm_up=4, delay=2 * sample) for name in ("shared hetero", "shared ddp")]
    return [case("plain"), case("alone"), with_a_cpu, *shared]


def report(targets, model, rounds, judged):
    print(f"| {model}, the GPU alone: samples/s | {spread((each['alone'] for each in rounds), '.0f')} | |")
    for what, over, under, has_target in [
        ("one rank: times plain Lightning", "alone", "plain", judged),
        ("with a CPU: times the GPU alone", "with a CPU", "alone", judged),
        ("a shared GPU, one rank slowed: times ddp", "shared hetero", "shared ddp", False),
    ]:
        if has_target:
            targets.check(f"{model}, {what}", ratios(rounds, over, under), ".3f", TARGET)
        else:
            print(f"| {model}, {what} | {spread(ratios(rounds, over, under), '.3f')} | |")
    alone_after = [seconds for each in rounds if (seconds := each["seconds until alone"]) < float("inf")]
    when = f", after {spread(alone_after, '.1f')} s" if alone_after else ""
    print(f"The CPU sat out in {len(alone_after)} of {len(rounds)} rounds{when}.", flush=True)


def give_up(*_):
    kill_descendants(os.getpid())
    sys.exit(f"The benchmark has not finished in {LONGEST} s. Is something else using the GPU or the cores?")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="The most for each model.")
    parser.add_argument("--cpu", action="store_true", help="Try the benchmark itself: no GPU, tiny models, no targets.")
    args, started = parser.parse_args(), psutil.Process().create_time()
    device, precision = "cpu" if args.cpu else "cuda", "32-true"
    if not args.cpu:
        if not torch.cuda.is_available():
            sys.exit(f"This benchmark needs a CUDA GPU, and torch {torch.__version__} finds none. --cpu runs without.")
        precision = "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else precision
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {precision}")
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if args.cpu else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(max(int(started + LONGEST - time.time()), 1))
    with Targets() as targets:
        quorum_request = {name: start(targets, name, device) for name in RANKS if name != "with a CPU"}
        for done, model in enumerate(f"tiny {each}" if args.cpu else each for each in MODELS):
            contest = cases(quorum_request, model, device, precision)
            seconds = (started + PLANNED - time.time()) / (len(MODELS) - done)
            rounds = interleaved(contest, args.rounds, model, seconds)
            report(targets, model, rounds, judged=not args.cpu)


if __name__ == "__main__":
    main()
