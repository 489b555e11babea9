"""Ray's cost: the time to the first step, the speed against the same ranks without it, and the driver's memory.

Needs Linux, the right to make namespaces, and an otherwise idle machine. docs/performance.md explains the method.
"""

import argparse
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))
from support import rays  # noqa: E402
from support.console import Console  # noqa: E402
from support.lan import Lan, can_make_namespaces  # noqa: E402

WARM_UP, TIMED = 10, 40
FIRST_STEP, SPEED, COPIES = 15, 0.97, 2


def train(steps, request=None, fresh=False):
    """Seconds to the end of the first step, and steps a second. With a ``request`` for workers, on Ray."""
    import lightning as L
    from torch.utils.data import DataLoader

    from lightning_hetero import HeteroStrategy, RayCluster

    sys.path.append(str(HERE))
    from workloads import conv_net

    class Stopwatch(L.Callback):
        def on_train_batch_end(self, *_):
            ends.append(time.monotonic())
            self.ends = ends

    cluster = RayCluster(**request) if request else None
    (model, data), stopwatch, ends = conv_net(128 * steps), Stopwatch(), []
    # With the progress bar and a logger, since on Ray both go through the driver.
    trainer = L.Trainer(
        strategy=HeteroStrategy(cluster=cluster, global_batch_size=128),
        accelerator="hetero",
        max_epochs=1,
        callbacks=stopwatch,
        logger=L.pytorch.loggers.CSVLogger("."),
        enable_checkpointing=False,
    )
    start = time.monotonic()
    trainer.fit(model, DataLoader(data, 64, shuffle=True))
    if fresh:
        cluster.close()
    timed = stopwatch.ends[min(WARM_UP, steps - 1) - 1 :]
    return stopwatch.ends[0] - start, (len(timed) - 1) / (timed[-1] - timed[0])


def round_trip():
    """The driver's peak memory beyond what it held before, in copies of a 1 GB model."""
    import lightning as L
    import torch

    from lightning_hetero import HeteroStrategy, RayCluster

    class Large(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.ones(1 << 24) for _ in range(16))

        def training_step(self, batch):
            return sum(each.sum() for each in self.weights)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model, cluster = Large(), RayCluster(workers=2)
    before, start = psutil.Process().memory_info().rss, time.monotonic()
    Path("/proc/self/clear_refs").write_text("5")
    trainer = L.Trainer(strategy=HeteroStrategy(cluster=cluster), accelerator="hetero", max_steps=1, logger=False)
    trainer.fit(model, torch.utils.data.DataLoader(torch.zeros(4), 2))
    peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    assert model.weights[-1][-1] < 1
    cluster.close()
    return (peak - before) / (1 << 30), time.monotonic() - start


@contextmanager
def frozen(lan, spared):
    """Stop every process of Ray's, so that the ranks without it have the cores to themselves."""
    kept = {member.pid for console in spared for member in console.program.members()}
    processes = [pid for host in lan.hosts for pid in host.processes() if pid not in kept]

    def send(number):
        for pid in processes:
            with suppress(psutil.Error):
                psutil.Process(pid).send_signal(number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)
        time.sleep(1)


def compare(lan, driver, rounds):
    """For each round, the speed on Ray over that under `hetero launch`: with Ray stopped, and with it idle."""
    runner = [sys.executable, "-m", "hetero_cli", "launch", "--coordinator", "alpha:29400", "--nodes", "2"]
    with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        ranks = [Console(stack, lan, host, {"HETERO_TOKEN": "secret"}, runner) for host in lan.hosts[:2]]

        def with_ray():
            return driver.run(lambda: train(WARM_UP + TIMED, {"workers": 2}))[1]

        def beside_ray():
            return min(speed for _, speed in threads.map(lambda rank: rank.run(lambda: train(WARM_UP + TIMED)), ranks))

        def without():
            with frozen(lan, ranks):
                return beside_ray()

        cases, results = [with_ray, beside_ray, without], []
        for number in range(rounds + 1):
            speeds = {case: case() for case in cases[number % 3 :] + cases[: number % 3]}
            print(f"round {number}: steps/s", *(f"{case.__name__} {speeds[case]:.2f}" for case in cases), flush=True)
            results.append([speeds[with_ray] / speeds[other] for other in (without, beside_ray)])
        return zip(*results[1:], strict=True)


def spread(values, form):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=18)
    args = parser.parse_args()
    if not can_make_namespaces():
        sys.exit("This benchmark needs iproute2 and the right to make network and mount namespaces.")
    with Lan() as lan, rays.running(lan, cpus=(1, 1)) as environment, ExitStack() as stack:
        driver = Console(stack, lan, lan.hosts[0], environment)
        starts = [driver.run(lambda: train(3, {"workers": 2}, fresh=True))[0] for _ in range(5)]
        print(f"From fit to the first step: {spread(starts, '.1f')} s; the target is {FIRST_STEP}.", flush=True)
        ratios, beside = compare(lan, driver, args.rounds)
        print(f"Speed on Ray over that without: {spread(ratios, '.3f')}; the target is {SPEED}.", flush=True)
        print(f"Over that of ranks beside an idle Ray: {spread(beside, '.3f')}.", flush=True)
        copies, seconds = driver.run(round_trip, timeout=600)
        print(f"A 1 GB model: {copies:.2f} more copies in the driver, in {seconds:.0f} s; the target is {COPIES}.")
    met = median(starts) <= FIRST_STEP and median(ratios) >= SPEED and copies <= COPIES
    print(f"Targets: {'met' if met else 'MISSED'}.")
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
