"""The exchange of weights under local steps, after Streaming DiLoCo (Douillard et al., 2025).

The trained weights form fragments, each of which is sent once in a round, at its own step. The ranks sum their weighted
changes in the background. The sum is applied when the next fragment is due, so the link is always busy, and a rank
waits only if that sum has not arrived by then.

No step is rolled back if a rank is lost. A rank whose sum fails trains on alone until the next fragment or report,
where the survivors form a new group. Only one all-reduce is in flight at a time, so a survivor is at most one result
behind. It copies that result from a rank that has applied it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hetero.balance.rounds import FRAGMENTS, fragments_due
from lightning_hetero.comm.channel import PendingExchange
from lightning_hetero.comm.world import Wait, World
from lightning_hetero.parallel.allreduce import AllReduce, Bf16AllReduce
from lightning_hetero.parallel.local.outer import OuterOptimizer, Part, flatten, split_into_fragments, unflatten

_TINY = 1e-6  # With no tokens on any rank, an average is weighted by samples. With no samples, it is uniform.


class _PendingSum(NamedTuple):
    parts: list[Part]
    changes: list[Tensor]
    is_outer_step: bool
    """Otherwise the ranks adopt their average."""
    counts: tuple[float, float]
    flat: Tensor
    """This holds the weighted changes, and then each part's coefficient and whether a hook has edited it."""
    wait: Wait


class LocalSteps(AllReduce):
    """Leaves each rank its own gradients while `takes_local_steps` is set, and otherwise sums them exactly.

    Of the methods that it adds, only `end_step`, `send_due_fragments`, `recover` and `average` involve other ranks.
    """

    can_sum_to_owners = False

    def __init__(self, world: World, atomically: Callable[[Callable[[], Any]], Any]) -> None:
        self.takes_local_steps = False
        super().__init__(world, atomically)
        self.weights_in_sync = True
        """Whether all ranks hold the same weights."""
        self.position = 0
        """The optimizer steps that this round has taken."""
        self.tokens_per_sample: float | None = None
        """The ratio in the latest report, if all its losses were means over tokens. Those then weight the changes."""
        self._outer = OuterOptimizer()
        self._parts: list[Part] = []
        self._trained: dict[Tensor, str] = {}
        self._versions: list[int] = []
        self._edited: list[set[int]] = []
        """For each fragment, the ``id`` of every parameter that a hook has changed since it was sent."""
        self._counts = (0.0, 0.0)
        """This rank's samples and tokens since the ranks last held one model."""
        self._sent_counts: list[tuple[float, float]] = []
        """For each fragment, the value of `_counts` when its latest applied all-reduce started."""
        self._pending: _PendingSum | None = None
        self._announcement: PendingExchange[None] | None = None
        self._failure: Exception | None = None
        self._generation = 0
        """The group to which `_pending` and `_failure` belong. In a later one, no sum starts before `average`."""
        self._applied, self._latest_sum = 0, torch.empty(0)

    @classmethod
    @override
    def obstacle(cls, optimizers: Sequence[Optimizer], is_manual: bool, repeats_closure: bool = False) -> str | None:
        if is_manual:
            return refusal("optimization is manual")
        if repeats_closure or any(isinstance(each, torch.optim.LBFGS) for each in optimizers):
            return refusal("the optimizer asks for several gradients in a step, as LBFGS and SAM do")
        return None

    @property
    def samples(self) -> float:
        """This rank's samples since the ranks last held one model."""
        return self._counts[0]

    def start_tracking(self, trained: Mapping[Tensor, str]) -> None:
        """If the ranks hold one model, start to measure the changes of the ``trained`` parameters."""
        if self.weights_in_sync:
            self._trained, self._parts, self.weights_in_sync = dict(trained), split_into_fragments(trained), False
            self._outer.anchor(trained)
            self._generation = self._world.generation
            self._counts, self._sent_counts = (0.0, 0.0), [(0.0, 0.0)] * FRAGMENTS
            self._edited, self._versions = [set() for _ in range(FRAGMENTS)], []

    def covers(self, parameters: Iterable[Tensor]) -> bool:
        """Return whether the fragments hold all of ``parameters``."""
        return all(each in self._trained for each in parameters)

    def forget(self) -> None:
        """Drop the outer optimizer's state, since exact steps follow. The weights must be in sync."""
        self._outer, self.position = OuterOptimizer(), 0

    def count(self, samples: float, tokens: float | None) -> None:
        """Add to the work behind this rank's changes. If the ``tokens`` are not known, they are estimated."""
        tokens = samples * (self.tokens_per_sample or 0.0) if tokens is None else tokens
        self._counts = (self._counts[0] + samples, self._counts[1] + tokens)

    def note_edits(self) -> None:
        """Before an optimizer step, find the parameters that have changed since the last one."""
        pairs = zip(self._trained, self._versions, strict=False)
        edited = [id(each) for each, version in pairs if each._version != version]
        for each in self._edited:
            each.update(edited)

    def end_step(self, length: int) -> None:
        """Count an optimizer step of a round of this ``length``. If a fragment is due, block for the previous one."""
        self.position = min(self.position + 1, length)
        self._versions = [each._version for each in self._trained]
        if fragments_due(self.position, length):
            if announcement := self._announcement:
                self._announcement = None
                announcement.result()
            self._while_connected(self._finish_sum)

    def send_due_fragments(self, length: int, has_reported: bool) -> None:
        """Start the sum that is due after `end_step`, without blocking."""
        if (due := fragments_due(self.position, length)) and self._world.size > 1:
            # A rank that has taken another path would never start this sum. Only an exchange can show that.
            if not has_reported:
                self._announcement = self._world.channel.post("sending a fragment of the weights", None)
            self._while_connected(partial(self._start_sum, due, is_outer_step=True))
        self.position %= length

    def recover(self) -> None:
        """If this rank's sum has failed, block until the survivors have formed a new group. The report must follow."""
        if (failure := self._current_failure()) and (on_failure := self._world.channel.on_failure):
            on_failure(failure)

    def average(self, trained: Mapping[Tensor, str]) -> bool:
        """Give all ranks their average weights, and return whether those differed. `mark_in_sync` must follow.

        This may be repeated in a new group, even if it has ended on some ranks.
        """
        if failure := self._current_failure():
            raise failure
        own = (self._applied, self.weights_in_sync)
        applied, in_sync = zip(*self._world.channel.exchange("averaging the weights", own), strict=True)
        if all(in_sync):
            return False
        is_same_group = self._generation == self._world.generation
        self.start_tracking(self._trained or trained)
        if is_same_group:
            self._finish_sum()
        elif min(applied) < max(applied):
            self._catch_up(applied.index(max(applied)), self._applied < max(applied))
        self._pending, self._failure, self._generation = None, None, self._world.generation
        for fragment in range(FRAGMENTS) if self._world.size > 1 else ():
            self._start_sum([fragment], is_outer_step=False)
            self._finish_sum()
        return True

    def mark_in_sync(self) -> None:
        """Note that `average` has ended."""
        if not self.weights_in_sync:
            self._outer.release()
            self.weights_in_sync = True

    @override
    def checkpoint_state(self, together: bool) -> dict[str, Any]:
        state = {"position": self.position, **self._outer.state_dict()} if together and self.takes_local_steps else None
        return super().checkpoint_state(together) | {"local_steps": state}

    @override
    def finish_resume(self, state: dict[str, Any]) -> None:
        if own := state["local_steps"]:
            self._outer.load_state_dict(own)
            self.position = own["position"]

    @override
    def transfer_state(self) -> tuple[Any, ...]:
        return self._outer.state_dict(), self.position, self._applied, self.takes_local_steps, self.tokens_per_sample

    @override
    def finish_transfer(self, state: tuple[Any, ...]) -> None:
        outer, self.position, self._applied, self.takes_local_steps, self.tokens_per_sample = state
        self._outer.load_state_dict(outer)

    @property
    @override
    def _has_peers(self) -> bool:
        return super()._has_peers and not self.takes_local_steps

    def _current_failure(self) -> Exception | None:
        return self._failure if self._generation == self._world.generation else None

    def _while_connected(self, communicate: Callable[[], None]) -> None:
        """Call ``communicate`` unless the group has failed. If the run can recover, keep an error for `recover`."""
        if self._generation == self._world.generation and not self._failure:
            try:
                communicate()
            except Exception as error:
                if self._world.channel.on_failure is None:
                    raise
                self._failure = error

    def _start_sum(self, fragments: list[int], is_outer_step: bool) -> None:
        parts = [each for each in self._parts if each.fragment in fragments]
        if not parts:
            return
        changes, weights = [self._outer.change(each) for each in parts], [self._coefficient(each) for each in parts]
        are_edited = [id(each.parameter) in self._edited[each.fragment] for each in parts]
        for fragment in fragments if is_outer_step else ():
            self._edited[fragment] = set()
        weighted = (change * weight for change, weight in zip(changes, weights, strict=True))
        flat = self._for_sending(flatten([*weighted, changes[0].real.new_tensor(weights + are_edited)]))
        world = self._world
        wait = world.start_sum(flat := flat.to(world.device) if world.backend == "nccl" or world.teams else flat)
        self._pending = _PendingSum(parts, changes, is_outer_step, self._counts, flat, wait)

    def _coefficient(self, part: Part) -> float:
        samples, tokens = (now - then for now, then in zip(self._counts, self._sent_counts[part.fragment], strict=True))
        return (tokens + _TINY * samples if self.tokens_per_sample else samples) + _TINY**2

    def _for_sending(self, flat: Tensor) -> Tensor:
        return flat

    def _finish_sum(self) -> None:
        if self._pending:
            self._world.finish(self._pending.wait)
            self._world.wait_for_nccl()
            self._apply(self._pending.flat)

    def _catch_up(self, source: int, is_behind: bool) -> None:
        """Send the latest sum from a rank that has applied it to those whose group failed before it arrived."""
        flat = self._pending.flat if is_behind and self._pending else self._latest_sum
        self._world.copy_from(source, [flat])
        if is_behind:
            self._apply(flat)

    def _apply(self, flat: Tensor) -> None:
        pending, self._pending = self._pending, None
        assert pending is not None
        self._applied, self._latest_sum = self._applied + 1, flat
        flat, count = flat.to("cpu", torch.promote_types(flat.dtype, torch.float32)), len(pending.parts)
        sums, (weights, edits) = unflatten(flat[: -2 * count], pending.changes), flat[-2 * count :].view(2, -1).tolist()
        for part, own, total, weight, edited in zip(pending.parts, pending.changes, sums, weights, edits, strict=True):
            if pending.is_outer_step:
                # Momentum would overshoot a hook's edit, and move a parameter that has been frozen.
                self._outer.step(part, total / weight, own, part.parameter.requires_grad and not edited)
            else:
                self._outer.adopt(part, total / weight)
            self._sent_counts[part.fragment] = pending.counts


class Bf16LocalSteps(LocalSteps, Bf16AllReduce):
    """Sends the changes, and any exact step's gradients, in bfloat16."""

    @override
    def _for_sending(self, flat: Tensor) -> Tensor:
        return flat.to(torch.bfloat16)


def refusal(because: str, remedy: str = "Leave local_steps unset") -> str:
    return f"local_steps cannot be used, because {because}. {remedy}."
