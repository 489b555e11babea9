"""A training script in which one rank suffers a fault at step 3:  faulty.py FAULT RANK [BACKEND]

The waits that follow a fault are cut short, unless REAL_WAITS is set. With SHARES, the optimizer is sharded by them.
LOCAL_STEPS sets that argument.
"""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

FAULT, RANK = sys.argv[1], int(sys.argv[2])
STRICKEN = int(os.environ.get("LOCAL_RANK", 0)) == RANK
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
if STRICKEN and FAULT == "import":
    print("fault fired")
    raise ImportError("no such module on this rank")

import lightning as L  # noqa: E402
from lightning.pytorch.callbacks import OnExceptionCheckpoint  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

from lightning_hetero import HeteroStrategy  # noqa: E402
from lightning_hetero.parallel.sharding import optimizers  # noqa: E402

sys.path[0] = str(Path(__file__).parents[1])
from support.models import Counting, samples  # noqa: E402

BACKEND = [*sys.argv, None][3]
if "REAL_WAITS" not in os.environ:
    limits = {"agreement": 2, "exception_hooks": 4} | ({"silence": 2} if FAULT == "SIGSTOP" else {})
    os.environ["HETERO_TIMEOUTS"] = json.dumps(limits)


def ctrl_c():
    time.sleep(0.5)  # The other rank has then ended its last step.
    os.killpg(0, signal.SIGINT)
    time.sleep(0.5)


class Faulty(Counting):
    def training_step(self, batch):
        if STRICKEN and self.global_step == 3:
            print("fault fired")
            match FAULT:
                case "exception":
                    raise KeyError("the original cause")
                case "SIGKILL" | "SIGTERM" | "SIGSTOP":
                    os.kill(os.getpid(), getattr(signal, FAULT))
                case "Ctrl-C":
                    ctrl_c()
                case "Ctrl-C-in-update":
                    step = optimizers.step
                    optimizers.step = lambda *args: (ctrl_c(), setattr(optimizers, "step", step), step(*args))
                case "exit":
                    os._exit(0)
                case "hang" | "wait":
                    time.sleep(1000)
        time.sleep(0.5 * (FAULT == "slow" and self.global_step >= 3))
        return super().training_step(batch)


trainer = L.Trainer(
    strategy=HeteroStrategy(
        timeout=timedelta(seconds=5 if FAULT == "hang" else 600),
        process_group_backend=BACKEND,
        local_steps=int(os.environ.get("LOCAL_STEPS", 1)),
        **{"sharding": "optimizer", "shares": json.loads(os.environ["SHARES"])} if "SHARES" in os.environ else {},
    ),
    accelerator="cpu",
    devices=2,
    max_steps=4 if FAULT in ("afterwards", "alone") else 100_000,
    logger=False,
    enable_progress_bar=False,
    callbacks=OnExceptionCheckpoint("."),
)
trainer.fit(Faulty(), DataLoader(samples(800), 4, num_workers=1))
if STRICKEN and FAULT == "afterwards":
    time.sleep(1)
    sys.exit(7)
if STRICKEN and FAULT == "alone":
    trainer.fit(Faulty(), DataLoader(samples(8), 4))
