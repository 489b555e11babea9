"""What a worker remembers of its steps from one group of ranks to the next."""

from dataclasses import dataclass, field
from typing import Any

from lightning_hetero.balance.balancer import remap_state
from lightning_hetero.comm.channel import Channel
from lightning_hetero.engine.findings import Obstacle


@dataclass
class StepFindings:
    obstacle: Obstacle | None = None
    """Why the step has to run on whole loader batches."""
    repeats_closure: bool = False
    """Whether the optimizer moves the weights between several calls of its closure."""
    costs: dict[str, Any] | None = None
    members: list[int] = field(default_factory=list)
    """The balancer's state, and the numbers of the workers that it describes."""
    cap: int | None = None
    """The most samples that this rank holds at once, since it has run out of memory. It is not shared."""

    def share(self, channel: Channel, members: list[int]) -> None:
        """Merge the findings of all ranks, which are now these ``members``. Blocks for all of them."""
        everyone = channel.exchange("regrouping", self)
        self.obstacle = next(filter(None, (each.obstacle for each in everyone)), None)
        self.repeats_closure = any(each.repeats_closure for each in everyone)
        costs, before = everyone[0].costs, everyone[0].members
        if costs and before != members:
            costs = remap_state(costs, [before.index(each) if each in before else None for each in members])
        self.costs, self.members = costs, members
