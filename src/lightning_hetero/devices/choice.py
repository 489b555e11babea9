"""Discovery of this machine's devices, and parsing of the Trainer's ``devices`` argument."""

import re
from collections.abc import Sequence

import torch

from lightning_hetero.devices import KINDS

_CPU = torch.device("cpu")
_USAGE = "Pass 'auto', a count, or names such as 'cuda:0,cuda:1,cpu'."


class AutoCount(int):
    """A device count that stands for ``devices="auto"`` while it passes through Lightning."""


class AutoDevices(list[torch.device]):
    """A list of devices that were chosen automatically, and not by the user."""


def present() -> list[torch.device]:
    """Return every device, fastest kind first. The CPU comes last, and only once."""
    gpus = [torch.device(name, index) for name, kind in KINDS.items() if name != "cpu" for index in range(kind.count())]
    return [*gpus, _CPU]


def unusable() -> dict[torch.device, str]:
    """Return the devices that torch cannot compute on, each with the reason. This initialises the GPU drivers."""
    return {each: reason for each in present()[:-1] if (reason := KINDS[each.type].why_unusable(each.index))}


def usable() -> list[torch.device]:
    left_out = unusable()
    return [each for each in present() if each not in left_out]


def parse(wanted: object) -> list[torch.device]:
    """Return a device for each rank, given a ``devices`` argument. A count takes the fastest, then more CPU ranks."""
    if isinstance(wanted, AutoCount | AutoDevices) or (isinstance(wanted, str) and wanted.strip().lower() == "auto"):
        return AutoDevices(usable())
    if isinstance(wanted, str):
        text = "".join(wanted.lower().split())
        wanted = int(text) if re.fullmatch(r"-?\d+", text) else _split_names(wanted.lower())
    if isinstance(wanted, torch.device):
        wanted = [wanted]
    if type(wanted) is int and (wanted == -1 or wanted > 0):
        return AutoDevices(usable()) if wanted == -1 else (usable() + [_CPU] * wanted)[:wanted]
    if not isinstance(wanted, Sequence) or not wanted:
        raise ValueError(f"devices={wanted!r} names no device. {_USAGE}")
    return [_parse_one(item, present()) for item in wanted]


def adds_cpu(devices: object) -> bool:
    """Return whether an automatic choice put a CPU beside the GPUs. The default global batch leaves that CPU out."""
    return isinstance(devices, AutoDevices) and len(devices) > 1


def _split_names(text: str) -> list[str]:
    return re.findall(r"[^\s,\[\]'\"]+", re.sub(r"\s*:\s*", ":", text))


def _parse_one(item: object, found: list[torch.device]) -> torch.device:
    match = re.fullmatch(r"([a-z_]*):?(\d*)", "".join(str(item).lower().split()))
    if match and any(match.groups()):
        kind, index = match[1].replace("rocm", "cuda"), int(match[2] or 0)
        if kind == "cpu":
            return _CPU
        # A bare index is a GPU's, as in Lightning.
        for device in found[:-1]:
            if device.index == index and kind in (device.type, "gpu", ""):
                return device
    raise ValueError(f"There is no device {str(item)!r} here. This machine has {', '.join(map(str, found))}. {_USAGE}")
