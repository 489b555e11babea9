"""The devices on this machine, and those that a user asks for."""

import re
from collections.abc import Sequence

import torch

from lightning_hetero.devices import KINDS

_CPU = torch.device("cpu")
_FORMS = "Pass 'auto', a count, or names such as 'cuda:0,cuda:1,cpu'."


class AutoCount(int):
    """The count that stands for "auto" on its way through Lightning."""


class AutoDevices(list[torch.device]):
    """Devices that we chose, and not the user."""


def present() -> list[torch.device]:
    """Every device, fastest kind first. The CPU counts once."""
    gpus = [torch.device(name, index) for name, kind in KINDS.items() if name != "cpu" for index in range(kind.count())]
    return [*gpus, _CPU]


def unusable() -> dict[torch.device, str]:
    """The devices that torch cannot compute on, each with the reason. Finding that out starts their driver."""
    return {each: reason for each in present()[:-1] if (reason := KINDS[each.type].why_unusable(each.index))}


def usable() -> list[torch.device]:
    left_out = unusable()
    return [each for each in present() if each not in left_out]


def parse(wanted: object) -> list[torch.device]:
    """One device a rank. A count takes the fastest, and then further ranks on the CPU."""
    if isinstance(wanted, AutoCount | AutoDevices) or (isinstance(wanted, str) and wanted.strip().lower() == "auto"):
        return AutoDevices(usable())
    if isinstance(wanted, str):
        text = "".join(wanted.lower().split())
        wanted = int(text) if re.fullmatch(r"-?\d+", text) else _items(wanted.lower())
    if isinstance(wanted, torch.device):
        wanted = [wanted]
    if type(wanted) is int and (wanted == -1 or wanted > 0):
        return AutoDevices(usable()) if wanted == -1 else (usable() + [_CPU] * wanted)[:wanted]
    if not isinstance(wanted, Sequence) or not wanted:
        raise ValueError(f"devices={wanted!r} names no device. {_FORMS}")
    return [_one(item, present()) for item in wanted]


def adds_cpu(devices: object) -> bool:
    """Whether we chose ``devices``, and put a CPU beside the GPUs. The default global batch does not count that."""
    return isinstance(devices, AutoDevices) and len(devices) > 1


def _items(text: str) -> list[str]:
    return re.findall(r"[^\s,\[\]'\"]+", re.sub(r"\s*:\s*", ":", text))


def _one(item: object, found: list[torch.device]) -> torch.device:
    match = re.fullmatch(r"([a-z_]*):?(\d*)", "".join(str(item).lower().split()))
    if match and any(match.groups()):
        kind, index = match[1].replace("rocm", "cuda"), int(match[2] or 0)
        if kind == "cpu":
            return _CPU
        # A bare index is a GPU's, as in Lightning.
        for device in found[:-1]:
            if device.index == index and kind in (device.type, "gpu", ""):
                return device
    raise ValueError(f"There is no device {str(item)!r} here. This machine has {', '.join(map(str, found))}. {_FORMS}")
