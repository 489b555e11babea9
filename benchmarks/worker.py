"""A contestant's script:  python worker.py ADDRESS STRATEGY CORE [CORE]

STRATEGY is "hetero", "ddp", or "tuned ddp" for that with our allocator setting.
"""

import os
import sys

ADDRESS, STRATEGY, *CORES = sys.argv[1:]
CORE = int(CORES[int(os.environ.get("LOCAL_RANK", 0))])
NODES = int(os.environ.get("WORLD_SIZE", len(CORES))) // len(CORES)
# Before torch starts any thread, so that all of them inherit it.
os.sched_setaffinity(0, {CORE})

import lightning as L  # noqa: E402
import timed  # noqa: E402

from lightning_hetero import HeteroStrategy  # noqa: E402
from lightning_hetero.devices.cpu import keep_freed_memory  # noqa: E402


def make_trainer(hetero=None, **options):
    strategy = HeteroStrategy(**hetero or {}) if STRATEGY == "hetero" else "ddp"
    return L.Trainer(strategy=strategy, accelerator="cpu", devices=len(CORES), num_nodes=NODES, **options)


if __name__ == "__main__":
    if STRATEGY == "tuned ddp":
        keep_freed_memory()
    timed.serve(ADDRESS, CORE, make_trainer)
