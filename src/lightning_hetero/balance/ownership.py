"""The planner that divides the optimizer's state between the ranks, by their free memory and their speed."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

FILLS = (0.6, 0.8, 1.0)
"""The fractions of each rank's memory to plan for. The first that fits is used, and activations get the rest."""
_TOO_SLOW = 0.1  # A rank below this fraction of the fastest rank's speed owns only what the others cannot hold.
_LARGE = 0.05  # A tensor with this fraction of the state is placed first, if it cannot be split.


class TensorCost(NamedTuple):
    """What one parameter costs the rank that owns it. A parameter that cannot be split has one row."""

    rows: int
    work: int
    """The time that a row takes to step, in any unit."""
    memory: int
    """The bytes of optimizer state for a row."""
    optimizer: int = 0
    """The optimizer's index. Optimizers step in turn, so each one's work is balanced separately."""


class RankBudget(NamedTuple):
    memory: int
    """The bytes on the rank's device that gradients, optimizer state and activations may take."""
    host_memory: int = 0
    """The rank's part of its node's host memory, in bytes."""
    node: int = 0
    is_cpu: bool = True
    speed: float = 1.0


class Shard(NamedTuple):
    """A range of a parameter's rows, and the ranks that hold its optimizer state: the owner, and then any backup.

    The planner names holders by rank. A running fit names them by member number, which survives a change of ranks.
    """

    rows: tuple[int, int]
    holders: tuple[int, ...]


class Ownership(NamedTuple):
    shards: list[list[Shard]]
    """The shards of each tensor, in the order of their rows."""
    owned: list[int]
    """The bytes of state that each rank owns."""
    fill: float | None
    """The one of `FILLS` that the plan stays within. With ``None``, some rank has more than it can hold."""
    has_backups: bool = False


def state_bytes(tensors: Sequence[TensorCost]) -> int:
    return sum(each.rows * each.memory for each in tensors)


def plan_ownership(tensors: Sequence[TensorCost], gradient_bytes: int, budgets: Sequence[RankBudget]) -> Ownership:
    """Give each row an owner, so that the owners finish together as far as their memory allows.

    Args:
        gradient_bytes: The bytes of the gradients, which every rank needs whatever it owns.
    """
    for fill in FILLS:
        free = {rank: int(fill * each.memory) - gradient_bytes for rank, each in enumerate(budgets)}
        # A rank whose gradients exceed `fill`, but fit in its memory, gets no state. That needs no higher `fill`.
        free = {rank: max(room, min(0, budgets[rank].memory - gradient_bytes)) for rank, room in free.items()}
        shards = _assign(tensors, free, [each.speed for each in budgets])
        if fits := min(free.values()) >= 0:
            break
    owned: Counter[int] = Counter()
    for tensor, parts in zip(tensors, shards, strict=True):
        for (start, stop), (owner,) in parts:
            owned[owner] += (stop - start) * tensor.memory
    return Ownership(shards, [owned[rank] for rank in range(len(budgets))], fill if fits else None)


def add_backups(
    plan: Ownership, tensors: Sequence[TensorCost], gradient_bytes: int, budgets: Sequence[RankBudget]
) -> Ownership:
    """Give every shard a second holder, on another node if there is one. If they do not all fit, add none."""
    free = {}
    for rank, budget in enumerate(budgets):
        room = min(budget.memory, budget.host_memory) if budget.is_cpu else budget.host_memory
        free[rank] = max(0, int(FILLS[1] * room) - budget.is_cpu * (gradient_bytes + plan.owned[rank]))
    shards: list[list[Shard]] = [[] for _ in tensors]
    by_owner: dict[int, list[tuple[int, tuple[int, int]]]] = {}
    for index, parts in enumerate(plan.shards):
        for rows, (owner,) in parts:
            by_owner.setdefault(owner, []).append((index, rows))
    for owner, owned in by_owner.items():
        others = {rank: room for rank, room in free.items() if rank != owner}
        others = {rank: room for rank, room in others.items() if budgets[rank].node != budgets[owner].node} or others
        if not others:
            return plan
        costs = [tensors[index]._replace(rows=stop - start) for index, (start, stop) in owned]
        placed = _assign(costs, others, [each.speed for each in budgets])
        if min(others.values()) < 0:
            return plan
        free |= others
        for (index, (first, _)), parts in zip(owned, placed, strict=True):
            shards[index] += [Shard((first + start, first + stop), (owner, *by)) for (start, stop), by in parts]
    return plan._replace(shards=[sorted(each) for each in shards], has_backups=True)


def relative_step_time(plan: Ownership, tensors: Sequence[TensorCost], speeds: Sequence[float]) -> float:
    """Return the time that the slowest holder takes for its shards, in the unit of work over speed."""
    work: Counter[int] = Counter()
    for tensor, parts in zip(tensors, plan.shards, strict=True):
        for (start, stop), holders in parts:
            work.update(dict.fromkeys(holders, (stop - start) * tensor.work))
    return max((amount / speeds[rank] for rank, amount in work.items()), default=0.0)


def _assign(tensors: Sequence[TensorCost], free: dict[int, int], speeds: Sequence[float]) -> list[list[Shard]]:
    """Divide the rows between the ranks in ``free``, and subtract their bytes from it, which may go below zero.

    Neighbouring tensors get the same rank, so that their gradients can be sent together.
    """
    memory = state_bytes(tensors)
    fractions = _fractions({rank: max(room, 0) / memory if memory else 1.0 for rank, room in free.items()}, speeds)
    work: Counter[int] = Counter()
    for each in tensors:
        work[each.optimizer] += each.rows * each.work
    quotas = {number: {rank: part * total for rank, part in fractions.items()} for number, total in work.items()}
    shards: list[list[Shard]] = [[] for _ in tensors]
    for index in sorted(range(len(tensors)), key=lambda index: tensors[index].memory <= _LARGE * memory):
        tensor, start = tensors[index], 0
        quota = quotas[tensor.optimizer]
        while start < tensor.rows:
            count = tensor.rows - start
            due = (rank for rank in quota if quota[rank] >= tensor.work / 2 and free[rank] >= tensor.memory)
            if (rank := next(due, None)) is not None:
                count = min(count, max(1, round(quota[rank] / tensor.work)))
            elif able := [rank for rank in free if free[rank] >= tensor.memory]:
                rank = max(able, key=lambda rank: (fractions[rank] > 0, quota[rank]))
            else:
                rank = max(free, key=free.__getitem__)
            if free[rank] >= tensor.memory > 0:
                count = min(count, free[rank] // tensor.memory)
            first = shards[index].pop().rows[0] if shards[index] and shards[index][-1].holders == (rank,) else start
            start += count
            shards[index].append(Shard((first, start), (rank,)))
            quota[rank] -= count * tensor.work
            free[rank] -= count * tensor.memory
    return shards


def _fractions(caps: dict[int, float], speeds: Sequence[float]) -> dict[int, float]:
    """Return fractions that are in proportion to ``speeds``, but at most ``caps`` if those add up to 1 or more."""
    fastest = max(speeds[rank] for rank in caps)
    ranks = [rank for rank in caps if speeds[rank] >= _TOO_SLOW * fastest]
    ranks = ranks if sum(caps[rank] for rank in ranks) >= 1 else list(caps)
    ranks.sort(key=lambda rank: caps[rank] / speeds[rank])
    fractions, left = dict.fromkeys(caps, 0.0), 1.0
    for position, rank in enumerate(ranks):
        fractions[rank] = min(caps[rank], left * speeds[rank] / sum(speeds[each] for each in ranks[position:]))
        left -= fractions[rank]
    return fractions
