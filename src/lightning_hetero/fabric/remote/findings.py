"""What the workers have learned about a loop's steps. It outlasts a change of ranks, and goes back to the driver."""

from dataclasses import dataclass, field
from typing import Any

from lightning_hetero.balance.balancer import remap_state
from lightning_hetero.comm.channel import Channel
from lightning_hetero.engine.findings import Obstacle
from lightning_hetero.engine.state_probe import CarriedState


@dataclass
class StepFindings:
    obstacle: Obstacle | None = None
    """Why the step has to run on whole loader batches."""
    state: CarriedState | None = None
    repeats_closure: bool | None = None
    """Whether the optimizer calls its closure several times in a step. Like `state`, it is ``None`` until known."""
    steps: int = 0
    """The steps taken so far, by which the probes of the loss are scheduled."""
    caps: dict[int, int] = field(default_factory=dict)
    """The most samples that a worker holds at once, by its number, if it has run out of memory."""
    costs: dict[str, Any] | None = None
    """The balancer's ``state_dict``."""
    members: list[int] = field(default_factory=list)
    """The worker number of each rank in `costs`."""

    def merge_across_ranks(self, channel: Channel, members: list[int]) -> None:
        """Give all ranks, which are now these ``members``, the same findings. Blocks for all of them."""
        first, *_ = everyone = channel.exchange("regrouping", self)
        self.obstacle = next(filter(None, (each.obstacle for each in everyone)), None)
        self.state = max((each.state for each in everyone if each.state is not None), default=None)
        self.repeats_closure = max((e.repeats_closure for e in everyone if e.repeats_closure is not None), default=None)
        self.caps = {n: each.caps[n] for n, each in zip(members, everyone, strict=False) if n in each.caps}
        costs, before = first.costs, first.members
        if costs and before != members:
            costs = remap_state(costs, [before.index(each) if each in before else None for each in members])
        self.costs, self.members, self.steps = costs, members, first.steps
