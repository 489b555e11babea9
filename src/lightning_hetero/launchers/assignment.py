"""Assigns each rank one of the devices that its Trainer names."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_hetero.comm.backends import RankLocation
from lightning_hetero.launchers.topology import RankSite


class DeviceOffer(NamedTuple):
    """The devices that a rank's Trainer names on the rank's own machine."""

    system: str
    nccl: str
    networks: Sequence[str]
    """The first three fields are as in `RankLocation`."""
    devices: list[str]
    takes_cpu: bool
    """Whether ranks beyond those devices may use the CPU."""
    adds_cpu: bool = False
    """Whether a CPU rank was added automatically beside the machine's GPUs."""


def assign_devices(sites: Sequence[RankSite], offers: Sequence[DeviceOffer]) -> list[RankLocation]:
    locations = []
    for site, offer in zip(sites, offers, strict=True):
        if site.device_index >= len(offer.devices) and not offer.takes_cpu:
            ranks = sum((each.node, each.view) == (site.node, site.view) for each in sites)
            raise ValueError(
                f"Node {site.node} ({site.host}) has {ranks} ranks, but its Trainer names only "
                f"{', '.join(offer.devices)}. Start fewer there, name more in `devices`, or pass "
                "accelerator='hetero' to put the rest on the CPU."
            )
        device = offer.devices[site.device_index] if site.device_index < len(offer.devices) else "cpu"
        locations.append(RankLocation(site.node, offer.system, device, offer.nccl, site.view, tuple(offer.networks)))
    return locations


def idle_gpus(sites: Sequence[RankSite], offers: Sequence[DeviceOffer]) -> list[str]:
    """Return the GPUs that a Trainer names, but for which the launcher started no rank."""
    last = {(site.node, site.view): (site, offer) for site, offer in zip(sites, offers, strict=True)}
    return [
        f"{device} on {site.host}"
        for site, offer in last.values()
        for device in offer.devices[site.device_index + 1 :]
        if device != "cpu"
    ]
