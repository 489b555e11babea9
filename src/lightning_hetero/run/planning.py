"""The balancer that a loop starts with."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.plan import apportion
from lightning_hetero.data.loaders import Kind, Source
from lightning_hetero.settings import Settings


class Planning:
    """Turns the settings into a loop's first plan, the same on every rank.

    Args:
        start: Relative shares to start from, if some are known.
        costs: What an earlier run learned.
        normalises: Whether the model normalises each rank's batch on its own.
        obstacle: Why steps cannot run as micro-batches, if that is known beforehand.
        say: Shows a message to the user, once.
    """

    def __init__(
        self,
        settings: Settings,
        size: int,
        stage: str,
        say: Callable[[str], None],
        *,
        start: Sequence[float] | None,
        costs: dict[str, Any] | None,
        normalises: bool,
        obstacle: str | None,
    ) -> None:
        self._settings, self._size, self._stage, self._say = settings, size, stage, say
        self._start, self._costs, self._normalises, self._obstacle = start, costs, normalises, obstacle

    def smallest_batch(self, sources: Sequence[Source]) -> int:
        """Two where there are enough: one sample breaks ``squeeze()``, BatchNorm and some metrics."""
        if self._size == 1 or self.one_at_a_time(sources) or 1 in self._settings.caps(self._size):
            return 1
        shares = self._settings.shares or [1] * self._size
        asked_for_one = any(source.total < 2 or 1 in apportion(source.total, shares) for source in sources)
        return 1 if asked_for_one and not self._normalises else 2

    def make_balancer(self, sources: Sequence[Source], minimum: int) -> Balancer:
        """One loss holds a mean over each loader's batch and takes one weight, so a rank must get the same
        fraction of each. The balancer therefore deals in units that divide every global batch.
        """
        totals, shares = [source.total for source in sources], self._settings.shares
        units = math.gcd(*totals)
        if self.one_at_a_time(sources):
            self._tell("balancing is off where batch_size=1, since such code may be unable to collate two samples")
            return Balancer(units, [1] * self._size, pinned=True)
        if len(sources) > 1 and units < 4 * self._size:
            self._tell(
                f"global batches of {' and '.join(map(str, totals))} divide into only {units} equal parts, so the "
                "split is coarse. Batch sizes with a larger common factor allow a finer one"
            )
        sharded = sources[0].kind is Kind.SHARDED
        balancer = Balancer(
            units,
            shares or (None if sharded else self._start) or [1] * self._size,
            pinned=shares is not None,
            minimum=math.ceil(minimum * units / min(totals)),
            unit=sum(totals) // units,
        )
        if self._costs:
            balancer.load_state_dict(self._costs)
        self._apply_caps(balancer, sum(totals))
        if sharded and not all(balancer.sizes):
            raise ValueError(
                f"With stream='sharded' every rank must read its shard, but the split is {list(balancer.sizes)}. "
                "Raise the global batch, or give every rank a share."
            )
        return balancer

    def _apply_caps(self, balancer: Balancer, total: int) -> None:
        caps = self._settings.caps(self._size)
        # Only a first step can show whether steps can be split, so it stays within the caps if it may.
        balancer.start_within(caps, can_split=self._settings.shares is not None and not self._obstacle)
        room = sum(total if cap is None else cap for cap in caps)
        if self._obstacle and room < total:
            raise ValueError(
                f"max_batch_size totals {room}, which is less than the global batch of {total}, and steps cannot "
                f"run as micro-batches because {self._obstacle}. Raise max_batch_size, or lower the global batch."
            )

    def one_at_a_time(self, sources: Sequence[Source]) -> bool:
        """Whether each rank is to get one sample a step."""
        settings = self._settings
        chosen = self._stage == "train" and (settings.shares is not None or settings.global_batch_size is not None)
        return not chosen and any(source.batch_size == 1 for source in sources)

    def _tell(self, message: str) -> None:
        if self._size > 1:
            self._say(f"{message}.")
