"""Compare the bridge's all-reduce with Gloo's, between two ranks on loopback. Needs an idle machine."""

import os
import secrets
import sys
import tempfile
import threading
import time
from statistics import median

import psutil
import torch
import torch.distributed as dist

import lightning_hetero  # noqa: F401

ROUNDS = 60
CASES = {"4 kB": (4_000, 50, 1.0), "100 MB": (100_000_000, 2, 1.2)}  # Bytes, calls in a round, target ratio.
MOST_BUFFERS = 64e6


def seconds(tensor, group, calls):
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor, group=group)
    return (time.perf_counter() - start) / calls


def extra_memory(tensor):
    """The most by which resident memory grows during a few all-reduces."""
    process, done, samples = psutil.Process(), threading.Event(), []
    before = process.memory_info().rss

    def sample():
        while not done.wait(0.0005):
            samples.append(process.memory_info().rss)

    (thread := threading.Thread(target=sample)).start()
    seconds(tensor, None, 5)
    done.set()
    thread.join()
    return max(samples) - before


def main(rank, path):
    torch.set_num_threads(1)
    dist.init_process_group("bridge", store=dist.FileStore(path, 2), rank=rank, world_size=2)
    buffers = extra_memory(torch.full((25_000_000,), 1e-9))
    gloo = dist.new_group(backend="gloo")
    lines, met = ["| tensor | Gloo, ms | bridge, ms | bridge over Gloo | target |", "| --- " * 5 + "|"], True
    for name, (size, calls, target) in CASES.items():
        tensor = torch.zeros(size // 4)
        rounds = [(seconds(tensor, gloo, calls), seconds(tensor, None, calls)) for _ in range(ROUNDS + 1)][1:]
        ratios = [ours / theirs for theirs, ours in rounds]
        times = " | ".join(f"{median(column) * 1e3:.3g}" for column in zip(*rounds, strict=True))
        lines.append(f"| {name} | {times} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) | {target} |")
        met &= median(ratios) <= target
    dist.destroy_process_group()
    if rank == 0:
        met &= buffers <= MOST_BUFFERS
        print(*lines, f"\nBuffers beyond a tensor of 100 MB: {buffers / 1e6:.0f} MB.", sep="\n")
        print(f"Targets: {'met' if met else 'MISSED'}.")
        sys.exit(0 if met else 1)


if __name__ == "__main__":
    os.environ.update(HETERO_TOKEN=secrets.token_hex(), MASTER_ADDR="127.0.0.1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, (f"{folder}/store",), nprocs=2)
