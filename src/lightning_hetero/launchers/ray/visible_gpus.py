"""Decides which of its node's GPUs each worker sees, and which one it uses."""

import math
from collections.abc import Sequence

from lightning_hetero.launchers.ray.placement import Bundle

MASKS = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"]


def devices_of(bundles: Sequence[Bundle], masks: Sequence[dict[str, str]]) -> list[tuple[str, dict[str, str]]]:
    """Return each worker's device and environment, given the visible-device variables that Ray set for each bundle.

    A node's workers all see the GPUs that any of them holds, as NCCL needs, and no others.
    """
    found: list[tuple[str, dict[str, str]]] = []
    for bundle, own in zip(bundles, masks, strict=True):
        held = [mask for other, mask in zip(bundles, masks, strict=True) if other.node == bundle.node and other.gpus]
        ids = {name: list(dict.fromkeys(each for mask in held for each in _ids(mask, name))) for name in MASKS}
        environment = {name: ",".join(each) for name, each in ids.items() if each} if held else {MASKS[0]: ""}
        if bundle.kind == "cpu":
            device = "cpu"
        elif any(len(_ids(mask, name)) > math.ceil(bundle.gpus) for mask in held for name in MASKS) or not environment:
            # Ray has set no mask of its own, so the GPUs are taken in order.
            earlier = sum(other.node == bundle.node for other in bundles[: len(found)])
            index = earlier // int(1 / bundle.gpus) if bundle.gpus < 1 else earlier * int(bundle.gpus)
            device = f"{bundle.kind}:{index}"
        else:
            name = next(iter(environment))
            device = f"{bundle.kind}:{ids[name].index(_ids(own, name)[0])}"
        found.append((device, environment))
    return found


def _ids(mask: dict[str, str], name: str) -> list[str]:
    return list(filter(None, mask.get(name, "").split(",")))
