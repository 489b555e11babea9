"""A contestant on Ray Train's Lightning integration:  python ray_train.py ADDRESS CORE CORE

It must run in a network namespace with no route out, since a starting Ray contacts cloud metadata addresses.
"""

import os
import sys
from pathlib import Path

import psutil
import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def rank(config):
    import lightning as L
    import timed
    from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, prepare_trainer

    def make_trainer(**options):
        plugins = [RayLightningEnvironment()]
        return prepare_trainer(L.Trainer(strategy=RayDDPStrategy(), plugins=plugins, accelerator="cpu", **options))

    core = config["cores"][ray.train.get_context().get_world_rank()]
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, {core})
    timed.serve(config["address"], core, make_trainer)


if __name__ == "__main__":
    address, *cores = sys.argv[1:]
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}
    # Ray lowers its workers' priority, which would leave one next to nothing of the shared core.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).resolve().parent), *sys.path])
    ray.init(num_cpus=3, include_dashboard=False, logging_level="ERROR", log_to_driver=False)
    TorchTrainer(
        rank,
        train_loop_config={"address": address, "cores": list(map(int, cores))},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=os.getcwd()),
    ).fit()
