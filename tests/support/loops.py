"""Hand-written loops with Fabric, on real ranks, under "ddp", or as the one-process reference."""

import lightning as L
import torch
from lightning.fabric.strategies import DDPStrategy

from lightning_hetero.fabric import HeteroStrategy
from support.rig import SPLITS


def launched(rig, split="lopsided", hetero=None, **options):
    """A Fabric whose run ends with the scenario, in the rig's folder. The arguments are as for `Rig.trainer`."""
    rig.enter_folder()
    if rig.reference:
        return L.Fabric(accelerator=rig.accelerator, devices=1, **options)
    if rig.ddp:
        strategy = DDPStrategy(process_group_backend="gloo", find_unused_parameters=True)
    else:
        shares = split if isinstance(split, list) else SPLITS.get(split, {}).get(rig.size)
        strategy = HeteroStrategy(
            **{"shares": shares, "timeout": 60, "process_group_backend": rig.backend} | (hetero or {})
        )
        rig.stack.push(lambda _, error, __: strategy._run and strategy.run.end(error) and None)
    if split == "moving":
        rig.move_plans()
    if rig.accelerator == "cuda":
        strategy.parallel_devices = [torch.device("cuda", 0)] * rig.size
    devices = rig.devices or (1 if rig.accelerator == "cuda" else rig.size)
    fabric = L.Fabric(
        strategy=strategy, accelerator="hetero" if rig.devices else rig.accelerator, devices=devices, **options
    )
    fabric.launch()
    return fabric


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def train(fabric, model, loader, loss_of, epochs=2, accumulate=1, optimizer=sgd, max_norm=None):
    """Return the weights, and this rank's batch size in each step."""
    model, optimizer = fabric.setup(model, optimizer(model))
    loader, sizes = fabric.setup_dataloaders(loader), []
    for _ in range(epochs):
        for batch in loader:
            with fabric.no_backward_sync(model, enabled=(len(sizes) + 1) % accumulate > 0):
                fabric.backward(loss_of(model, batch) / accumulate)
            sizes.append(len(batch[0]))
            if len(sizes) % accumulate == 0:
                if max_norm:
                    fabric.clip_gradients(model, optimizer, max_norm=max_norm)
                optimizer.step()
                optimizer.zero_grad()
    return {name: each.cpu() for name, each in model.state_dict().items()}, sizes
