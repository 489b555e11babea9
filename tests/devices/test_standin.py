"""The stand-in keeps the promises that other tests rely on. It is installed for good, so these run on a pool's rank."""

import gc

import pytest
import torch

pytestmark = [pytest.mark.standin, pytest.mark.parametrize("on_standin", ["cuda"], indirect=True)]


def test_a_wait_runs_only_the_work_that_it_needs(on_standin):
    def scenario(_):
        api, hosts = torch.standin, []
        with api.stream(api.Stream()):
            hosts.append(torch.ones(1, device="standin").to("cpu", non_blocking=True))
        hosts.append((value := torch.full((1,), 2.0, device="standin")).to("cpu", non_blocking=True))
        (event := api.Event()).record(api.current_stream())
        hosts.append(value.add_(1).to("cpu", non_blocking=True))
        seen = []
        for wait in (lambda: None, event.synchronize, value.item, api.synchronize):
            wait()
            seen.append(torch.cat(hosts).nan_to_num(-1).tolist())
        return seen

    assert on_standin.run(scenario)[0] == [[-1, -1, -1], [-1, 2, -1], [-1, 2, 3], [1, 2, 3]]


@pytest.mark.parametrize(("pinned", "non_blocking", "arrives"), [(True, True, 2), (False, True, 1), (True, False, 1)])
def test_only_a_non_blocking_copy_reads_a_pinned_buffer_late(on_standin, pinned, non_blocking, arrives):
    def scenario(_):
        copy = (host := torch.ones(1, pin_memory=pinned)).to("standin", non_blocking=non_blocking)
        host.numpy()[0] = 2
        return copy.item()

    assert on_standin.run(scenario)[0] == arrives


def test_queued_draws_follow_the_devices_generator_as_it_was_at_the_launch(on_standin):
    def scenario(_):
        def draw():
            return torch.nn.functional.dropout(torch.randn(32, device="standin"))

        host, own = torch.get_rng_state(), torch.standin.get_rng_state()
        first, second = draw(), draw()
        torch.standin.set_rng_state(own)
        assert torch.equal(first, draw())
        assert not torch.equal(first, second)
        assert torch.equal(host, torch.get_rng_state())

    on_standin.run(scenario)


def test_memory_is_counted_once_for_a_tensor_and_its_views_and_runs_out(on_standin):
    def scenario(_):
        def counts():
            held = api.memory_allocated(), api.memory_reserved(), api.max_memory_allocated()
            return *(each - before for each in held), api.mem_get_info()[0]

        gc.collect()
        (api := torch.standin).empty_cache()
        api.reset_peak_memory_stats()
        api.capacity = (before := api.memory_allocated()) + 1000
        view = torch.zeros(150, device="standin")[:1]
        with pytest.raises(torch.OutOfMemoryError):
            torch.zeros(101, device="standin")
        seen = [counts()]
        del view
        seen.append(counts())
        api.empty_cache()
        return [*seen, counts()]

    assert on_standin.run(scenario)[0] == [(600, 600, 600, 400), (0, 600, 600, 400), (0, 0, 600, 1000)]


def test_spent_time_is_queued_and_events_measure_it(on_standin):
    from support import standin

    def scenario(_):
        device = standin.AsCuda(torch.device("standin", 0))
        start = device.mark()
        standin.spend(device.device, 0.05)
        end = device.mark()
        with pytest.raises(RuntimeError, match="completed"):
            start.elapsed_time(end)
        return device.seconds_between(start, end)

    assert on_standin.run(scenario)[0] > 0.049
