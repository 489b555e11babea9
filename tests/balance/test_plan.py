from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.balance.plan import apportion, bounds

shares = st.lists(st.integers(0, 50) | st.floats(0, 1e6), min_size=1, max_size=8).filter(any)


@given(st.integers(0, 300), shares)
def test_sizes_sum_to_the_total_and_stay_within_one_of_their_quota(total, shares):
    sizes = apportion(total, shares)
    assert sum(sizes) == total
    for size, share in zip(sizes, shares, strict=True):
        assert abs(size - total * (share / sum(shares))) < 1 + 1e-9
        assert share or not size


@given(st.integers(1, 60), shares, st.integers(1, 4))
def test_no_size_falls_between_zero_and_the_minimum(total, shares, minimum):
    sizes = apportion(total, shares, minimum)
    assert sum(sizes) == total
    assert all(size == 0 or size >= min(minimum, total) for size in sizes)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6))
def test_slices_tile_the_global_batch(sizes):
    batch = list(range(sum(sizes)))
    assert [index for rank in range(len(sizes)) for index in batch[bounds(sizes, rank)]] == batch


def test_ties_go_to_the_lower_rank():
    assert apportion(4, [1, 1, 1]) == (2, 1, 1)
