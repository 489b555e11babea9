"""The speed of a run that began with a useless rank, against one that never had it.

Needs Linux, the right to make namespaces, and an otherwise idle machine. docs/performance.md explains the method.
"""

import argparse
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))
from support import rays  # noqa: E402
from support.console import Console  # noqa: E402
from support.lan import Lan, can_make_namespaces  # noqa: E402

WARM_UP, TIMED, BATCH = 50, 100, 32
SPEED = 0.97


def train(workers):
    """Steps a second after the warm-up, and the seconds of training after which one rank was left."""
    import lightning as L
    from torch.utils.data import DataLoader

    from lightning_hetero import HeteroStrategy, RayCluster

    sys.path.append(str(HERE))
    from workloads import conv_net

    class Stopwatch(L.Callback):
        def __init__(self):
            self.ends = []

        def on_train_batch_start(self, *_):
            time.sleep(0.2 * (socket.gethostname() == "beta"))

        def on_train_batch_end(self, trainer, *_):
            self.ends.append((time.monotonic(), trainer.world_size))

    cluster, stopwatch = RayCluster(workers=workers), Stopwatch()
    model, data = conv_net(BATCH * (WARM_UP + TIMED))
    strategy = HeteroStrategy(cluster=cluster, global_batch_size=BATCH)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(strategy=strategy, accelerator="hetero", max_epochs=1, callbacks=stopwatch, **options)
    trainer.fit(model, DataLoader(data, BATCH, shuffle=True))
    cluster.close()
    alone = [moment for moment, ranks in stopwatch.ends if ranks == 1] or [float("inf")]
    return TIMED / (stopwatch.ends[-1][0] - stopwatch.ends[WARM_UP - 1][0]), alone[0] - stopwatch.ends[0][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    args = parser.parse_args()
    if not can_make_namespaces():
        sys.exit("This benchmark needs iproute2 and the right to make network and mount namespaces.")
    ratios, delays = [], []
    with Lan() as lan, rays.running(lan, cpus=(1, 1)) as environment, ExitStack() as stack:
        driver = Console(stack, lan, lan.hosts[0], environment)
        for number in range(args.rounds):
            order = (None, 1) if number % 2 else (1, None)
            results = {workers: driver.run(lambda workers=workers: train(workers)) for workers in order}
            ratios.append(results[None][0] / results[1][0])
            delays.append(results[None][1])
            print(f"round {number}: {results[None][0]:.1f} steps/s with it, {results[1][0]:.1f} without", flush=True)
    print(f"It is retired after {median(delays):.1f} s ({min(delays):.1f} to {max(delays):.1f}).")
    print(f"Speed over that without it: {median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f}); target {SPEED}.")
    sys.exit(0 if median(ratios) >= SPEED else 1)


if __name__ == "__main__":
    main()
