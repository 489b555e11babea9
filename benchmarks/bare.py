"""A hand-written loop with a fixed split: no Lightning, no loader and no checks. It shows what the machine allows."""

import time

import torch
import torch.distributed as dist
from workloads import WORKLOADS


def run(_, workload, steps, percent, batch=None):
    """Time the loop as `timed.run` does, in an earlier fit's process group. Rank 0 gets ``percent`` of the samples."""
    build, usual = WORKLOADS[workload]
    total = 2 * (batch or usual)
    first = round(total * percent / 100)
    own = total - first if dist.get_rank() else first
    torch.manual_seed(0)
    model, data = build(own)
    (inputs, targets), optimizer, ends = data.tensors, model.configure_optimizers(), []
    flat = torch.zeros(sum(each.numel() for each in model.parameters()))
    for each, part in zip(model.parameters(), flat.split([each.numel() for each in model.parameters()]), strict=True):
        each.grad = part.view_as(each)
    for _ in range(steps):
        flat.zero_()
        loss = torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        (loss * own / total).backward()
        dist.all_reduce(flat)
        optimizer.step()
        ends.append(time.monotonic())
    return {"batch": total, "ends": ends}
