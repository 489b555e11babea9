"""Which backend joins these ranks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_hetero.devices import Device, device_for

BACKENDS = ("gloo", "nccl", "bridge")


class Place(NamedTuple):
    """Where a rank runs."""

    node: int
    system: str
    device: str
    has_nccl: bool
    view: str = ""
    """Which GPUs the rank sees. A launcher may make each rank's own GPU its first."""

    @property
    def kind(self) -> Device:
        return device_for(torch.device(self.device))


def choose_backend(requested: str | None, places: Sequence[Place]) -> str:
    if requested is not None:
        if obstacle := _obstacle(requested, places):
            raise ValueError(
                f"process_group_backend={requested!r} cannot join these ranks: {obstacle}. "
                "Leave it unset, or pass 'bridge'."
            )
        return requested
    if not _obstacle("nccl", places):
        return "nccl"
    # Gloo neither authenticates nor encrypts, so it is not chosen between machines.
    one_machine = len({place.node for place in places}) == 1
    return "gloo" if one_machine and not _obstacle("gloo", places) else "bridge"


def teams(backend: str, places: Sequence[Place]) -> list[list[int]]:
    """The ranks of each node that have a faster backend among themselves than the one that joins all."""
    members: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
    for rank, place in enumerate(places):
        faster = place.kind.team_backend
        if faster and backend != "nccl" and (faster != "nccl" or place.has_nccl):
            team = members[place.node, faster]
            if all(places[other] != place for other in team):
                team.append(rank)
    return [team for team in members.values() if len(team) > 1]


def _obstacle(backend: str, places: Sequence[Place]) -> str | None:
    seated: dict[Place, int] = {}
    for rank, place in enumerate(places):
        if backend not in place.kind.backends:
            needs = "needs a CUDA device for each rank" if backend == "nccl" else "cannot carry its tensors"
            return f"rank {rank} is on {place.device}, and {backend} {needs}"
        if backend != "bridge" and place.system != places[0].system:
            return f"rank 0 runs {places[0].system} and rank {rank} {place.system}"
        if backend == "nccl" and not place.has_nccl:
            return f"the torch of rank {rank} was built without it"
        if backend == "nccl" and (first := seated.setdefault(place, rank)) != rank:
            return f"ranks {first} and {rank} share {place.device}"
    return None
