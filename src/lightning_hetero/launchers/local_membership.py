"""The membership of the ranks that one script has started on its own machine."""

import os
import sys
from datetime import timedelta

import torch.distributed as dist
from typing_extensions import override

from lightning_hetero.control.processes import kill_descendants
from lightning_hetero.control.quorum import QuorumRequest
from lightning_hetero.elastic.membership import Membership, Quorum, update_rank_variables
from lightning_hetero.launchers.job import Job


class LocalMembership(Membership):
    """Lets any rank but 0 retire. All ranks call `regroup` together, and a retired rank's process exits there."""

    may_change = True

    def __init__(self, quorum: Quorum, job: Job) -> None:
        super().__init__(quorum, job.starting_size, job.detector.aborter)
        self._job = job

    @override
    def may_retire(self, rank: int) -> bool:
        return rank > 0

    @override
    def regroup(self, request: QuorumRequest) -> None:
        members, rank, _ = self.quorum
        staying = [each for each, member in enumerate(members) if member.number not in request.retiring]
        dist.destroy_process_group()
        self._job.shrink(staying)
        if rank not in staying:
            # The rest of the script is for the ranks that have the trained model.
            sys.stdout.flush()
            sys.stderr.flush()
            kill_descendants(os.getpid())
            os._exit(0)
        self.quorum = Quorum(tuple(members[each] for each in staying), staying.index(rank))
        update_rank_variables(self.quorum.role)

    @override
    def connect(self, backend: str, timeout: timedelta) -> None:
        self._job.connect(backend, timeout)
