"""The ranks that one script has started on its own machine, of which all but rank 0 may be retired."""

import os
import sys
from datetime import timedelta

import torch.distributed as dist
from typing_extensions import override

from lightning_hetero.launch.children import kill_descendants
from lightning_hetero.launch.job import Job
from lightning_hetero.launch.membership import Lineup, Membership, Standing, renumber


class Siblings(Membership):
    may_change = True

    def __init__(self, lineup: Lineup, job: Job) -> None:
        super().__init__(lineup, job.starting_size, job.watch.cords)
        self._job = job

    @override
    def may_retire(self, rank: int) -> bool:
        return rank > 0

    @override
    def regroup(self, standing: Standing) -> None:
        members, rank, _ = self.lineup
        staying = [each for each, member in enumerate(members) if member.number not in standing.retiring]
        dist.destroy_process_group()
        self._job.shrink(staying)
        if rank not in staying:
            # The rest of the script is for the ranks that have the trained model.
            sys.stdout.flush()
            sys.stderr.flush()
            kill_descendants(os.getpid())
            os._exit(0)
        self.lineup = Lineup(tuple(members[each] for each in staying), staying.index(rank))
        renumber(self.lineup.role)

    @override
    def connect(self, backend: str, timeout: timedelta) -> None:
        self._job.connect(backend, timeout)
