"""Every time limit of the control plane and of a failure, in one place."""

import json
import os
from typing import NamedTuple


class Timeouts(NamedTuple):
    """Time limits, in seconds. The strategy's ``timeout``, for a rank that is alive but slow, is the user's."""

    start_up: float = 1800
    """For a rank to reach the Trainer, or a worker to start."""
    no_route: float = 60
    """For the coordinator's machine to answer a starting rank, or a driver, at all."""
    connect: float = 25
    """For a connection to a process that is known to be listening."""
    gloo_connect: float = 60
    """For a Gloo group to form."""
    probe: float = 5
    """For an address or a Ray head to answer."""
    heartbeat: float = 0.5
    """Between an agent's heartbeats."""
    silence: float = 15
    """For which a machine or a link may be silent, or a rank of a script frozen, before it counts as lost."""
    frozen_worker: float = 4
    """For which a driver's worker may be frozen. It is shorter than `silence`, since the run goes on without it."""
    agreement: float = 5
    """For the other ranks to fail in the same way as one has."""
    grace: float = 2
    """Between a job's failure and the end of ranks 1 and up."""
    exception_hooks: float = 15
    """For rank 0 to run its exception hooks after that. It gets half if a silence has come first."""
    termination: float = 20
    """For the ranks to reach the end of a step after SIGTERM."""
    saving: float = 900
    """For a checkpoint after a failure."""
    stopping: float = 25
    """For which a driver's workers may stay silent once the run has failed. A third, once a result has come."""
    unpacking: float = 30
    """The least that a worker has to unpickle a call."""
    shutdown: float = 5
    """For processes and Ray's resources to be released."""


def timeouts() -> Timeouts:
    """Return the limits in force. Tests shorten them through HETERO_TIMEOUTS, which holds a JSON object."""
    return Timeouts(**json.loads(os.environ.get("HETERO_TIMEOUTS", "{}")))
