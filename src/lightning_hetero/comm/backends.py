"""The choice of the process group backend that connects a set of ranks."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lightning_hetero.control.secret import is_encryption_disabled
from lightning_hetero.devices import Device, device_for

BACKENDS = ("gloo", "nccl", "bridge")
DECLARED = "declared"
"""This is the name of the network that the user has declared to be trusted, with ``HETERO_ENCRYPT=0``."""


class RankLocation(NamedTuple):
    """The node, operating system and device of one rank."""

    node: int
    system: str
    device: str
    nccl: str
    """This is the rank's NCCL release, or "" if it has none."""
    view: str = ""
    """This names the GPUs that the rank sees. A launcher may make each rank's own GPU its first."""
    networks: tuple[str, ...] = ()
    """These are the `trusted_networks` of the rank's process."""

    @property
    def kind(self) -> Device:
        return device_for(torch.device(self.device))

    @property
    def gpu(self) -> tuple[int, str, str]:
        """Return a key that is equal for ranks that share a device."""
        return self.node, self.view, self.device


def trusted_networks() -> tuple[str, ...]:
    """Return the networks on which this process may send unencrypted tensors: its allocation's, and a declared one."""
    jobs = [f"{name}={os.environ[name]}" for name in ("SLURM_JOB_ID", "PBS_JOBID") if os.environ.get(name)]
    return (*jobs, DECLARED) if is_encryption_disabled() else tuple(jobs)


def choose_backend(requested: str | None, places: Sequence[RankLocation]) -> str:
    """Return ``requested`` if it can connect these ranks and raise if not, or choose a backend if it is ``None``.

    Gloo and NCCL neither authenticate nor encrypt, so Gloo is chosen only on one node, and NCCL only on one node or
    a trusted network.
    """
    if requested is not None:
        if reason := _why_unusable(requested, places):
            raise ValueError(
                f"process_group_backend={requested!r} cannot join these ranks: {reason}. "
                "Leave it unset, or pass 'bridge'."
            )
        return requested
    is_one_node = len({place.node for place in places}) == 1
    is_trusted = is_one_node or any(all(each in place.networks for place in places) for each in places[0].networks)
    if is_trusted and can_use_nccl(places):
        return "nccl"
    return "gloo" if is_one_node and not _why_unusable("gloo", places) else "bridge"


def can_use_nccl(places: Sequence[RankLocation]) -> bool:
    return not _why_unusable("nccl", places)


def teams(backend: str, places: Sequence[RankLocation]) -> list[list[int]]:
    """Return the teams, which are the ranks of one node that share a faster backend than ``backend``."""
    members: defaultdict[tuple[int, str, str], list[int]] = defaultdict(list)
    for rank, place in enumerate(places):
        faster = place.kind.team_backend
        if faster and backend != "nccl" and (faster != "nccl" or place.nccl):
            team = members[place.node, faster, place.nccl]
            if all(places[other].gpu != place.gpu for other in team):
                team.append(rank)
    return [team for team in members.values() if len(team) > 1]


def _why_unusable(backend: str, places: Sequence[RankLocation]) -> str | None:
    """Return why ``backend`` cannot connect these ranks, or ``None`` if it can."""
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
