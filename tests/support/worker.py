"""A script whose ranks stay up and run whatever a test sends them. Rank 0 starts the others, as any script does."""

import json
import os
import sys
import traceback
from multiprocessing.connection import Client
from pathlib import Path

import cloudpickle
import torch

TESTS = Path(__file__).resolve().parents[1]
sys.path[:1] = [str(TESTS), str(TESTS.parent)]

from lightning_hetero.launchers import start  # noqa: E402
from support.models import Net, samples  # noqa: E402
from support.rig import Rig  # noqa: E402


def no_gloo(*args, **kwargs):
    raise AssertionError("A run on the bridge opened a Gloo group.")


def has_foreign_groups():
    """Groups that a scenario has left would keep later runs' ranks from sitting out."""
    job = start._jobs[0]
    return len(torch.distributed.distributed_c10d._world.pg_map) > 1 or (
        torch.distributed.is_initialized() and not job.owns_default_group
    )


def main(address, size, backend, devices):
    if devices and "standin" in devices:
        from support import standin

        standin.install(as_a_mac=os.environ.get("LOCAL_RANK", "0") == "0")
    if backend == "bridge" or (devices and not any("cuda" in each for each in devices)):
        torch.distributed.distributed_c10d.ProcessGroupGloo = no_gloo
    rig = Rig(size, Path.cwd(), backend=backend, devices=devices)
    rig.trainer("equal", max_steps=1).fit(Net(), rig.loader(samples(8), 2))
    with Client(address) as test:
        test.send(torch.distributed.get_rank())
        while task := test.recv_bytes():
            scenario, rig = cloudpickle.loads(task)
            environment = dict(os.environ)
            try:
                reply = (rig.play(scenario), None)
            except BaseException as error:
                reply = (None, (type(error).__name__, str(error), traceback.format_exc()))
            os.environ.clear()
            os.environ.update(environment)
            test.send_bytes(cloudpickle.dumps((reply, has_foreign_groups())))


if __name__ == "__main__":
    main(sys.argv[1], *json.loads(sys.argv[2]))
