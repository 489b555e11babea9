"""Which backend joins these ranks."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_hetero.control.secret import is_encryption_disabled
from lightning_hetero.devices import Device, device_for

BACKENDS = ("gloo", "nccl", "bridge")
DECLARED = "declared"
"""The name of a network that the user trusts."""


class RankLocation(NamedTuple):
    """Where a rank runs."""

    node: int
    system: str
    device: str
    nccl: str
    """Its NCCL's release, or "" if it has none."""
    view: str = ""
    """Which GPUs the rank sees. A launcher may make each rank's own GPU its first."""
    networks: tuple[str, ...] = ()
    """The `trusted_networks` of its process."""

    @property
    def kind(self) -> Device:
        return device_for(torch.device(self.device))

    @property
    def gpu(self) -> tuple[int, str, str]:
        """Equal for ranks that share a device."""
        return self.node, self.view, self.device


def trusted_networks() -> tuple[str, ...]:
    """Name the networks on which this process may send tensors in the clear: its allocation's, and a declared one."""
    jobs = [f"{name}={os.environ[name]}" for name in ("SLURM_JOB_ID", "PBS_JOBID") if os.environ.get(name)]
    return (*jobs, DECLARED) if is_encryption_disabled() else tuple(jobs)


def choose_backend(requested: str | None, places: Sequence[RankLocation]) -> str:
    """Gloo and NCCL neither authenticate nor encrypt, so by default they stay within a machine or a trusted network."""
    if requested is not None:
        if obstacle := _obstacle(requested, places):
            raise ValueError(
                f"process_group_backend={requested!r} cannot join these ranks: {obstacle}. "
                "Leave it unset, or pass 'bridge'."
            )
        return requested
    one_machine = len({place.node for place in places}) == 1
    is_trusted = one_machine or any(all(each in place.networks for place in places) for each in places[0].networks)
    if is_trusted and can_use_nccl(places):
        return "nccl"
    return "gloo" if one_machine and not _obstacle("gloo", places) else "bridge"


def can_use_nccl(places: Sequence[RankLocation]) -> bool:
    return not _obstacle("nccl", places)


def teams(backend: str, places: Sequence[RankLocation]) -> list[list[int]]:
    """The ranks of each node that have a faster backend among themselves than the one that joins all."""
    members: defaultdict[tuple[int, str, str], list[int]] = defaultdict(list)
    for rank, place in enumerate(places):
        faster = place.kind.team_backend
        if faster and backend != "nccl" and (faster != "nccl" or place.nccl):
            team = members[place.node, faster, place.nccl]
            if all(places[other].gpu != place.gpu for other in team):
                team.append(rank)
    return [team for team in members.values() if len(team) > 1]


def _obstacle(backend: str, places: Sequence[RankLocation]) -> str | None:
    first_on: dict[tuple[int, str, str], int] = {}
    for rank, place in enumerate(places):
        if backend not in place.kind.backends:
            needs = "needs a CUDA device for each rank" if backend == "nccl" else "cannot carry its tensors"
            return f"rank {rank} is on {place.device}, and {backend} {needs}"
        if backend != "bridge" and place.system != places[0].system:
            return f"rank 0 runs {places[0].system} and rank {rank} {place.system}"
        if backend == "nccl" and not place.nccl:
            return f"the torch of rank {rank} was built without it"
        if backend == "nccl" and place.nccl != places[0].nccl:
            return f"rank 0 has {places[0].nccl} and rank {rank} {place.nccl}"
        if backend == "nccl" and (first := first_on.setdefault(place.gpu, rank)) != rank:
            return f"ranks {first} and {rank} share {place.device}"
    return None
