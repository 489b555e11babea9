from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.balance.ownership import FILLS, RankBudget, TensorCost, add_backups, plan_ownership, state_bytes

PLENTY = 10**12
TENSORS = st.lists(
    st.builds(TensorCost, st.integers(1, 300), st.integers(1, 50), st.integers(0, 100), st.integers(0, 1)),
    min_size=1,
    max_size=12,
)
BUDGETS = st.lists(
    st.builds(
        RankBudget,
        st.integers(0, 200_000),
        st.integers(0, 400_000),
        st.integers(0, 2),
        st.booleans(),
        st.floats(1e-6, 100),
    ),
    min_size=1,
    max_size=5,
)


def held(plan, tensors, position):
    """The bytes of which each rank is the owner, at position 0, or the backup."""
    counts = Counter()
    for tensor, shards in zip(tensors, plan.shards, strict=True):
        for (start, stop), holders in shards:
            counts[holders[position]] += (stop - start) * tensor.memory
    return counts


def assert_every_row_is_in_one_shard(plan, tensors):
    for tensor, shards in zip(tensors, plan.shards, strict=True):
        assert [row for each in shards for row in range(*each.rows)] == list(range(tensor.rows))
        assert all(start < stop for (start, stop), _ in shards)


@given(TENSORS, st.integers(0, 5000), BUDGETS)
def test_every_row_has_one_owner_and_a_plan_that_fits_says_so(tensors, shared, budgets):
    plan = plan_ownership(tensors, shared, budgets)
    assert_every_row_is_in_one_shard(plan, tensors)
    assert plan.owned == [held(plan, tensors, 0)[rank] for rank in range(len(budgets))]
    fits = all(shared + own <= each.memory for own, each in zip(plan.owned, budgets, strict=True))
    assert fits == (plan.fill is not None)
    if plan.fill:
        assert all(shared + own <= plan.fill * e.memory for own, e in zip(plan.owned, budgets, strict=True) if own)


@given(TENSORS, BUDGETS)
def test_state_fits_whenever_each_rank_has_a_row_to_spare(tensors, budgets):
    row = max(each.memory for each in tensors)
    if sum(max(each.memory - row, 0) for each in budgets) >= state_bytes(tensors):
        assert plan_ownership(tensors, 0, budgets).fill


@given(TENSORS, BUDGETS)
def test_a_backup_is_on_another_node_if_there_is_one_and_fits_in_host_memory(tensors, budgets):
    plan = plan_ownership(tensors, 0, budgets)
    backed = add_backups(plan, tensors, 0, budgets)
    if not backed.has_backups:
        assert backed == plan
        return
    assert_every_row_is_in_one_shard(backed, tensors)
    assert held(backed, tensors, 0) == held(plan, tensors, 0)
    assert all(count <= budgets[rank].host_memory for rank, count in held(backed, tensors, 1).items())
    has_nodes = len({each.node for each in budgets}) > 1
    for owner, backup in {each.holders for shards in backed.shards for each in shards}:
        assert budgets[owner].node != budgets[backup].node if has_nodes else owner != backup


@pytest.mark.parametrize(
    ("budgets", "owned"),
    [
        ([(PLENTY, 3), (PLENTY, 1)], [6000, 2000]),
        ([(PLENTY, 50), (PLENTY, 1)], [8000, 0]),
        ([(10_000, 50), (PLENTY, 1)], [2000, 6000]),
        ([(4500, 50), (PLENTY, 1)], [0, 8000]),
    ],
    ids=["by speed", "a slow rank owns nothing", "a small fast rank is filled first", "offload"],
)
def test_shares_of_the_state(budgets, owned):
    plan = plan_ownership(
        [TensorCost(100, 4, 8)] * 10, 4000, [RankBudget(room, speed=speed) for room, speed in budgets]
    )
    assert (plan.owned, plan.fill) == (owned, FILLS[0])
    assert sum(map(len, plan.shards)) <= 11, "at most one tensor is split"


def test_each_optimizer_is_divided_by_itself_and_two_ranks_back_each_other_up():
    tensors, budgets = [TensorCost(10, 4, 8, 0), TensorCost(10, 4, 8, 1)], [RankBudget(PLENTY, PLENTY)] * 2
    plan = add_backups(plan_ownership(tensors, 0, budgets), tensors, 0, budgets)
    assert plan.shards == [[((0, 5), (0, 1)), ((5, 10), (1, 0))]] * 2


def test_a_large_tensor_that_cannot_be_split_is_placed_before_the_small_ones_fill_the_room():
    tensors = [TensorCost(1, 10, 10)] * 60 + [TensorCost(1, 900, 900)]
    assert plan_ownership(tensors, 0, [RankBudget(1000), RankBudget(520)]).owned == [980, 520]
