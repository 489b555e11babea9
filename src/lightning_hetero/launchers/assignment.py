"""Giving each rank one of the devices that its Trainer names."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_hetero.comm.backends import RankLocation
from lightning_hetero.launchers.topology import RankSite


class DeviceOffer(NamedTuple):
    """What a rank's Trainer names, on the rank's own machine."""

    system: str
    nccl: str
    networks: Sequence[str]
    """These three are as in `RankLocation`."""
    devices: list[str]
    takes_cpu: bool
    """Whether ranks beyond those devices may use the CPU."""
    adds_cpu: bool = False
    """Whether we have started a CPU rank beside the machine's GPUs, which the user did not ask for."""


def assign_devices(sites: Sequence[RankSite], offers: Sequence[DeviceOffer]) -> list[RankLocation]:
    places = []
    for site, offer in zip(sites, offers, strict=True):
        if site.device_index >= len(offer.devices) and not offer.takes_cpu:
            ranks = sum((each.node, each.view) == (site.node, site.view) for each in sites)
            raise ValueError(
                f"Node {site.node} ({site.host}) has {ranks} ranks, but its Trainer names only "
                f"{', '.join(offer.devices)}. Start fewer there, name more in `devices`, or pass "
                "accelerator='hetero' to put the rest on the CPU."
            )
        device = offer.devices[site.device_index] if site.device_index < len(offer.devices) else "cpu"
        places.append(RankLocation(site.node, offer.system, device, offer.nccl, site.view, tuple(offer.networks)))
    return places


def idle_gpus(sites: Sequence[RankSite], offers: Sequence[DeviceOffer]) -> list[str]:
    """Those that were named, but for which the launcher started no rank."""
    last = {(site.node, site.view): (site, offer) for site, offer in zip(sites, offers, strict=True)}
    return [
        f"{device} on {site.host}"
        for site, offer in last.values()
        for device in offer.devices[site.device_index + 1 :]
        if device != "cpu"
    ]
