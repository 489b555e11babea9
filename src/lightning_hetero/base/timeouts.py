"""The time limits of the control plane and of a failure, in one place."""

import json
import os
from typing import NamedTuple


class Timeouts(NamedTuple):
    """Time limits, in seconds. The strategy's ``timeout``, for a rank that is alive but slow, is the user's."""

    start_up: float = 1800
    """How long a rank may take to reach the Trainer, or a worker to start."""
    no_route: float = 60
    """How long the coordinator's machine may take to answer a starting rank, or a driver, at all."""
    connect: float = 25
    """How long a connection to a process that is known to be listening may take."""
    gloo_connect: float = 60
    """How long a Gloo group may take to form."""
    probe: float = 5
    """How long the coordinator or a Ray head may take to answer a request."""
    heartbeat: float = 0.5
    """The time between an agent's heartbeats."""
    silence: float = 15
    """How long a machine or a link may be silent, or a rank of a script frozen, before it counts as lost."""
    frozen_worker: float = 4
    """How long a driver's worker may be frozen. It is shorter than `silence`, since the run goes on without it."""
    agreement: float = 5
    """How long a rank that has failed waits for the others to fail in the same way."""
    grace: float = 2
    """The time from a job's failure until ranks 1 and up are ended."""
    exception_hooks: float = 15
    """How long rank 0 may then run its exception hooks. It gets half of this if the failure was a silent rank."""
    termination: float = 20
    """How long the ranks may take to finish a step after SIGTERM."""
    saving: float = 900
    """How long a checkpoint after a failure may take."""
    stopping: float = 25
    """How long a driver's workers may stay silent after a failure. A third applies once a result has arrived."""
    unpacking: float = 30
    """The shortest time that a worker is given to unpickle a call."""
    shutdown: float = 5
    """How long processes and Ray's resources may take to be released."""


def timeouts() -> Timeouts:
    """Return the limits in force. Tests shorten them through HETERO_TIMEOUTS, which holds a JSON object."""
    return Timeouts(**json.loads(os.environ.get("HETERO_TIMEOUTS", "{}")))
