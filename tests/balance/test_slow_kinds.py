"""A GPU that runs 2,500 samples a second beside a CPU that runs 25, on simulated time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.data.splitter import BatchSplitter, SplitMethod
from support.simulation import cpu

GPU, CPU = cpu(1 / 2500, fixed=0.009), cpu(1 / 25)


def started(total, with_trial=True, **options):
    balancer = Balancer(total, [1, 1], **{"idles": True, "slowness": [1, 50]} | options)
    balancer.minimize_untimed_shares(with_trial)
    balancer.restart()
    return balancer


def run(balancer, costs, steps, ahead=0):
    """The seconds that they take. The first takes five times as long, and loaders fetch so many steps ``ahead``."""
    spent = 0.0
    for _ in range(steps):
        sizes = balancer.split(balancer.step, balancer.total)
        seconds = [cost(size * balancer.unit) if size else 1e-3 for cost, size in zip(costs, sizes, strict=True)]
        seconds = [each * (1 if balancer.step else 5) for each in seconds]
        spent += max(seconds)
        balancer.advance(seconds, balancer.step + 1 + ahead)
    return spent


@pytest.mark.parametrize("ahead", [0, 16], ids=["no workers", "8 workers"])
def test_the_first_20_steps_take_at_most_a_fifth_longer_than_on_the_gpu_alone(ahead):
    alone = run(Balancer(128, [1]), [GPU], 20)
    assert run(started(128, minimum=2), [GPU, CPU], 20, ahead) <= 1.2 * alone
    assert run(Balancer(128, [1, 1], minimum=2), [GPU, CPU], 20, ahead) > 10 * alone, "from an equal start"


def test_whole_loader_batches_stay_on_the_gpu_until_trying_the_cpu_costs_next_to_nothing():
    balancer = started(4, with_trial=False, unit=128)
    assert run(balancer, [GPU, CPU], 20) == run(Balancer(4, [1], unit=128), [GPU], 20)
    assert balancer.costs() is not None, "it can be retired without a trial"
    assert run(balancer, [GPU, CPU], 4000) <= 1.02 * 4000 * GPU(512)
    assert not balancer.untimed


@pytest.mark.parametrize(("total", "unit"), [(128, 1), (32, 4)], ids=["slices", "whole batches"])
def test_a_slow_kind_that_turns_out_to_be_fast_gets_its_share(total, unit):
    balancer = started(total, with_trial=unit == 1, unit=unit, slowness=[1, 5])
    run(balancer, [cpu(0.01), cpu(0.03)], 60, ahead=4)
    assert balancer.sizes[1] == pytest.approx(total / 4, abs=1)


def test_a_share_grows_only_within_free_memory_and_that_is_reported():
    splitter = BatchSplitter(SplitMethod.SLICED, balancer := started(128, minimum=2), [128], 1)
    for _ in range(40):
        # The GPU needs 1 MB a sample, so the CPU is taken to need 2.
        splitter.limit_by_memory([balancer.sizes[0] * 10**6, 0], [None, 21 * 10**6], [None, None])
        run(balancer, [cpu(0.01), cpu(0.02)], 1)
    assert (balancer.sizes, balancer.memory_bound_ranks()) == ((118, 10), [1])
    splitter.limit_by_memory([118 * 10**6, 0], [None, 21 * 10**6], [None, 8])
    assert balancer.memory_limits == [None, None], "micro-batches of 8 fit"


@pytest.mark.parametrize(("free", "share"), [(9 * 10**6, 8), (7 * 10**6, 0)])
def test_a_loader_batch_goes_only_to_a_rank_with_room_for_it(free, share):
    splitter = BatchSplitter(
        SplitMethod.WHOLE_BATCHES, balancer := started(32, False, unit=4, slowness=[1, 5]), [4], 1, window=32
    )
    for _ in range(40):
        splitter.limit_by_memory([4 * 10**6, 0], [None, free], [None, None])
        run(balancer, [cpu(0.01), cpu(0.03)], 1)
    assert balancer.sizes[1] == share


@pytest.mark.parametrize(("can_split", "cap", "named"), [(False, 135, [0]), (True, 135, []), (False, 255, [])])
def test_a_cap_is_reported_only_if_it_binds_the_plan(can_split, cap, named):
    (balancer := Balancer(256, [1, 1])).set_caps([cap, None], can_split)
    run(balancer, [GPU, CPU], 30)
    assert balancer.memory_bound_ranks() == named


@given(
    st.lists(st.sampled_from([1, 5, 50]), min_size=1, max_size=6), st.integers(1, 300), st.integers(1, 3), st.booleans()
)
def test_a_slow_start_deals_every_sample_and_at_most_the_least_share_to_a_slow_rank(others, total, minimum, trial):
    balancer = Balancer(total, [1] * (len(others) + 1), minimum=minimum, idles=True, slowness=[*others, 1])
    balancer.minimize_untimed_shares(trial)
    for step in (0, 10):
        sizes = balancer.split(step, total)
        assert sum(sizes) == total
        assert all(sizes[rank] <= minimum * (trial and not step) for rank in balancer.slow)
        assert all(size == 0 or size >= min(minimum, total) for size in sizes)
