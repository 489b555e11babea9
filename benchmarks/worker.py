"""A contestant's script:  python worker.py ADDRESS STRATEGY CORE [CORE]

STRATEGY is "hetero", "ddp", "tuned ddp" for that with our allocator setting, "FSDP2", or "bare" for `bare.run`.
"Fabric hetero" and "Fabric ddp" train with `timed.run_fabric`.
"""

import os
import sys

import bare
import lightning as L
import timed
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_hetero import HeteroStrategy
from lightning_hetero.devices.cpu import keep_freed_memory

ADDRESS, STRATEGY, *CORES = sys.argv[1:]
CORE = int(CORES[int(os.environ.get("LOCAL_RANK", 0))])
NODES = int(os.environ.get("WORLD_SIZE", len(CORES))) // len(CORES)


def make_trainer(hetero=None, **options):
    strategy = HeteroStrategy(**hetero or {}) if STRATEGY == "hetero" else "ddp"
    if STRATEGY == "FSDP2":
        strategy = ModelParallelStrategy(data_parallel_size=len(CORES), tensor_parallel_size=1)
    return L.Trainer(strategy=strategy, accelerator="cpu", devices=len(CORES), num_nodes=NODES, **options)


def make_fabric():
    return L.Fabric(strategy=STRATEGY.removeprefix("Fabric "), accelerator="cpu", devices=len(CORES))


if __name__ == "__main__":
    # After the imports, which would take long on a slow core. Later threads inherit it.
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {CORE})
    if STRATEGY in ("tuned ddp", "Fabric ddp", "bare"):
        keep_freed_memory()
    if STRATEGY.startswith("Fabric "):
        timed.serve(ADDRESS, CORE, make_fabric, timed.run_fabric, first_fit=timed.run_fabric)
    else:
        timed.serve(ADDRESS, CORE, make_trainer, bare.run if STRATEGY == "bare" else timed.run)
