from itertools import accumulate, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.balance.curve import Curve
from lightning_hetero.balance.planner import best_split, slowest_seconds


@st.composite
def curves(draw):
    widths = draw(st.lists(st.integers(1, 8), min_size=2, max_size=4))
    slopes = [draw(st.sampled_from([1e-4, 0.01, 0.3, 1, 2.5, 100])) for _ in widths]
    rises = (width * slope for width, slope in zip(widths, slopes, strict=True))
    return Curve(
        list(zip(accumulate(widths, initial=0), accumulate(rises, initial=draw(st.floats(0, 20))), strict=True))
    )


@given(st.lists(curves(), min_size=1, max_size=4), st.integers(1, 18), st.integers(1, 2))
def test_the_planner_matches_brute_force(curves, total, minimum):
    least = min(minimum, total)
    splits = [sizes for sizes in product([0, *range(least, total + 1)], repeat=len(curves)) if sum(sizes) == total]
    sizes = best_split(curves, total, minimum)
    assert sizes in splits
    assert slowest_seconds(curves, sizes, minimum) == pytest.approx(
        min(slowest_seconds(curves, each, minimum) for each in splits)
    )


@given(curves(), st.floats(0, 40))
def test_size_inverts_seconds(curve, size):
    assert curve.size(curve.seconds(size)) == pytest.approx(size, abs=1e-4)


def test_a_gpu_is_filled_before_a_cpu_gets_its_proportional_share():
    gpu, cpu = Curve([(1, 10.0), (200, 10.1), (400, 20.2)]), Curve([(0, 0.0), (1, 1.0)])
    assert best_split([gpu, cpu], 128) == (118, 10)
