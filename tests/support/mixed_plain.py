"""`lightning_hetero.plain` on a slow CPU and a GPU, or the stand-in for one:  mixed_plain.py KIND"""

import math
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path[0] = str(Path(__file__).parents[1])
from lightning_hetero.plain import DistributedTrainer  # noqa: E402
from support.hardware import Hardware  # noqa: E402
from support.plain import Net, Noise, Parts, config, match_one_process, note, noted, rank  # noqa: E402

KIND, FOLDER = sys.argv[1], Path.cwd()


class NoiseOnGpu(Hardware, Noise):
    """Workers get the device with this loader."""


def slow_cpu(_, inputs):
    note(FOLDER, "sizes", len(inputs))
    time.sleep(0.02 * (rank() is not None and inputs.is_cpu))


def small_gpu(_, inputs):
    if not inputs.is_cpu and len(inputs) > 8:
        raise torch.OutOfMemoryError("out of memory")


def summed(outputs, targets):
    return F.cross_entropy(outputs, targets, reduction="none").sum() / 12


Hardware(KIND)
loader = partial(NoiseOnGpu, KIND)
settings = config(1, num_gpu_workers=1)
trainer, results = match_one_process(Parts(partial(Net, before=slow_cpu)), loader, settings, [12], tolerance=1e-3)
assert results[-1]["devices_used"] == sorted(["cpu", f"{KIND}:0"])
assert all(each.is_cpu for each in trainer.model.parameters())
on_gpu, on_cpu = noted(FOLDER, "sizes")
assert (on_gpu[-1], max(on_cpu)) == (24, 2), (on_gpu, on_cpu)
assert len(on_cpu) < 20, on_cpu  # It is timed, with its replays, and then idles.
factory = Parts(partial(Net, before=slow_cpu), lambda: summed)
match_one_process(factory, loader, settings, [8], lambda of_rows: of_rows() / 2, tolerance=1e-3)
match_one_process(Parts(partial(Net, before=small_gpu)), loader, settings, [5], tolerance=1e-3)
settings.use_mixed_precision, settings.gradient_clipping = True, 1.0
results = DistributedTrainer(Parts(partial(Net, nn.Dropout(0.1)), nn.CrossEntropyLoss), loader(), settings).train(6)
assert all(math.isfinite(each["avg_loss"]) for each in results)
assert 0 < results[-1]["avg_grad_norm"] < 10, results
print("matches the reference")
