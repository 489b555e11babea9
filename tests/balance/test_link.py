from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.link import effective_working_seconds

ONCE, PER_SAMPLE = (2, 60), (1, 1.5)


def step(sizes, link):
    """Each rank's working and sending time, and the step's. Backward is two thirds of a sample's cost."""
    working = [once + each * size for once, each, size in zip(ONCE, PER_SAMPLE, sizes, strict=True)]
    sending = [each * size * 2 / 3 for each, size in zip(PER_SAMPLE, sizes, strict=True)]
    starts = [seconds - span for seconds, span in zip(working, sending, strict=True)]
    return working, sending, max(*working, max(starts) + link)


def settled(link, knows_the_link):
    balancer = Balancer(128, [1, 1])
    for number in range(60):
        working, sending, seconds = step(balancer.sizes, link)
        balancer.advance(
            effective_working_seconds(working, sending, seconds - max(working)) if knows_the_link else working,
            number + 1,
        )
    return step(balancer.sizes, link)[2]


def test_a_rank_with_a_slow_optimizer_gets_less_when_the_link_waits_for_its_first_gradients():
    assert settled(70, knows_the_link=True) < 0.97 * settled(70, knows_the_link=False)


def test_a_link_that_keeps_up_changes_nothing():
    assert settled(10, knows_the_link=True) == settled(10, knows_the_link=False)
