"""The updates of `lightning_hetero.plain` at unequal shares, against one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from lightning_hetero.plain import DistributedTrainer
from support.plain import (
    Net,
    Noise,
    Parts,
    config,
    in_loader_batches,
    match_one_process,
    note,
    noted,
    once,
    rank,
    slow_last_rank,
)
from support.processes import ROOT, run_python

WHOLE = "each rank runs whole loader batches"


def errors(outputs, targets):
    return F.cross_entropy(outputs, targets, reduction="none")


SLICED = {
    "weighted classes": (lambda: nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]), ignore_index=0), None),
    "a sum": (lambda: nn.CrossEntropyLoss(reduction="sum"), None),
    "a sum over the size": (lambda: lambda out, y: errors(out, y).sum() / len(y), None),
    "a masked mean": (lambda: lambda out, y: (errors(out, y) * (y > 0)).sum() / (y > 0).sum().clamp(min=1), None),
    "a branch": (lambda: lambda out, y: errors(out, y).mean() if (y >= 0).all() else None, None),
    "a sum over a constant": (lambda: lambda out, y: errors(out, y).sum() / 12, lambda of_rows: of_rows() / 2),
}


@pytest.mark.parametrize("name", SLICED)
def test_a_loss_that_can_be_sliced_is_balanced(name, tmp_path, capsys):
    criterion, loss_of = SLICED[name]
    factory = Parts(partial(Net, before=slow_last_rank(tmp_path)), criterion)
    match_one_process(factory, Noise, config(learning_rate=0.01), [12], loss_of, tolerance=1e-4)
    assert WHOLE not in capsys.readouterr().out
    assert noted(tmp_path, "sizes")[0][-1] > 12


def gathered_mean(outputs, targets):
    if rank() is not None:
        dist.all_gather([torch.empty_like(outputs) for _ in range(2)], outputs.detach())
    return errors(outputs, targets).mean()


UNSLICED = {
    "the loss cannot be seen to be": Parts(criterion=lambda: lambda out, y: errors(out, y).mean().sqrt()),
    "depends on the other samples": Parts(partial(Net, before=lambda _, x: x - x.mean(0)), nn.CrossEntropyLoss),
    "the step fails": Parts(partial(Net, before=lambda _, x: x.view(12, 10)), nn.CrossEntropyLoss),
    "calls a collective": Parts(criterion=lambda: gathered_mean),
}


@pytest.mark.parametrize("cause", UNSLICED)
def test_any_other_step_runs_again_in_whole_loader_batches(cause, capsys):
    match_one_process(UNSLICED[cause], Noise, config(), [4], in_loader_batches(2))
    (message,) = [each for each in capsys.readouterr().out.splitlines() if WHOLE in each]
    assert cause in message


def test_whole_loader_batches_keep_the_weights_of_their_classes(capsys):
    def fixed_size(_, inputs):
        assert rank() is None or len(inputs) == 12

    match_one_process(Parts(partial(Net, before=fixed_size)), Noise, config(), [4])
    assert "reference: window" in capsys.readouterr().out


def test_batches_of_one_sample_keep_the_weights_of_their_classes():
    match_one_process(Parts(), Noise, config(batch_size=1), [5])


def test_an_optimizer_that_calls_its_closure_many_times(tmp_path):
    def lbfgs(model, settings):
        return torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    match_one_process(Parts(optimizer=lbfgs), Noise, config(), [3, 2], tolerance=1e-3)


def test_an_optimizer_that_ignores_its_closure_is_refused():
    class Deaf(torch.optim.SGD):
        def step(self, closure=None):
            return super().step()

    with pytest.raises(RuntimeError, match="has not called its closure"):
        DistributedTrainer(Parts(optimizer=lambda model, _: Deaf(model.parameters())), Noise(), config()).train(2)


def test_ranks_and_calls_draw_their_own_dropout_masks(tmp_path):
    def draw(_, inputs):
        note(tmp_path, "drawn", int(torch.randint(1 << 30, ())))

    trainer = DistributedTrainer(Parts(partial(Net, before=draw)), Noise(), config())
    last = []
    for _ in range(2):
        trainer.train(3)
        last += [each[-1] for each in noted(tmp_path, "drawn")]
    assert len(set(last)) == 4


def limited(folder, where, most):
    """Return a ``before`` under which rank 0 runs out of memory with more samples than ``most``."""

    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    def before(model, inputs):
        model.calls = getattr(model, "calls", 0) + 1
        note(folder, "sizes", len(inputs))
        if rank() == 0 and len(inputs) > most:
            (inputs := inputs.clone().requires_grad_()).register_hook(fail)
            return inputs if where == "backward" else fail()
        return None

    return before


@pytest.mark.parametrize(("where", "most", "cap"), [("forward", 3, 2), ("backward", 1, 1)])
def test_a_rank_that_runs_out_of_memory_goes_on_in_micro_batches(where, most, cap, tmp_path, capsys):
    factory = Parts(partial(Net, before=limited(tmp_path, where, most)))
    trainer, _ = match_one_process(factory, Noise, config(batch_size=20), [4, 2])
    assert capsys.readouterr().err.count(f"rank 0 ran out of memory, and now holds at most {cap} samples") == 1
    assert trainer.model.calls == 6


class WithPenalty(Net):
    def forward(self, inputs):
        return (outputs := super().forward(inputs)), outputs.square().mean()


class Annealed:
    """It is no module, counts its calls, and takes a model's second output."""

    calls = 0

    def __call__(self, outputs, targets):
        self.calls += 1
        loss = (
            errors(outputs[0], targets)[targets != 1].mean() if self.calls > 8 else F.cross_entropy(outputs[0], targets)
        )
        return loss + outputs[1] / self.calls


@pytest.mark.parametrize("most", [99, 8])
def test_a_criterion_counts_each_step_once_with_probes_and_micro_batches(most, tmp_path, capsys):
    factory = Parts(partial(WithPenalty, before=limited(tmp_path, "forward", most)), Annealed)
    match_one_process(factory, Noise, config(batch_size=24), [11])
    assert WHOLE not in capsys.readouterr().out


def test_spectral_normalisation_is_balanced(tmp_path, capsys):
    def model():
        torch.manual_seed(0)
        return Net(nn.utils.spectral_norm(nn.Linear(8, 8)), before=slow_last_rank(tmp_path))

    match_one_process(Parts(model), Noise, config(), [8], tolerance=1e-4)
    assert WHOLE not in capsys.readouterr().out


@pytest.mark.parametrize("criterion", [nn.CrossEntropyLoss, lambda: lambda out, y: errors(out, y).mean().sqrt()])
def test_a_model_that_remembers_its_samples_keeps_equal_batches(criterion, tmp_path, capsys):
    def before(model, inputs):
        slow_last_rank(tmp_path)(model, inputs)
        earlier, *later = model.means
        model.means = (*later, inputs.mean(0)[None])
        return inputs + earlier

    def model():
        (net := Net(before=before)).means = (torch.zeros(1, 10),) * next(ranks_in_process)
        return net

    ranks_in_process = iter([1, 2])  # The reference runs both ranks' batches in turn.
    match_one_process(Parts(model, criterion), Noise, config(), [9], in_loader_batches(2))
    assert WHOLE in capsys.readouterr().out


def test_an_error_that_says_nothing_of_the_size_is_raised(tmp_path):
    def before(_, inputs):
        if rank() == 1 and len(inputs) == 12 and once(tmp_path / "fired"):
            raise OSError("a file is gone")

    with pytest.raises(OSError, match="a file is gone"):
        DistributedTrainer(Parts(partial(Net, before=before)), Noise(), config()).train(3)


def test_a_later_call_starts_from_the_split_that_was_learned(tmp_path):
    trainer = DistributedTrainer(Parts(partial(Net, before=slow_last_rank(tmp_path))), Noise(), config())
    trainer.train(12)
    earlier = len(noted(tmp_path, "sizes")[0])
    trainer.train(1)
    assert max(noted(tmp_path, "sizes")[0][earlier:]) > 12


@pytest.mark.parametrize("workers", [2, 1])
def test_micro_batches_do_not_hide_that_samples_depend_on_each_other(workers, tmp_path):
    def before(model, inputs):
        limited(tmp_path, "forward", 6)(model, inputs)
        return inputs - inputs.mean(0)

    with pytest.raises(torch.OutOfMemoryError, match="cannot be divided, because a sample's loss depends"):
        DistributedTrainer(Parts(partial(Net, before=before)), Noise(), config(workers)).train(3)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("standin", "cuda", "mps")]
)
def test_a_gpu_beside_a_cpu(tmp_path, kind):
    output = run_python(ROOT / "tests/support/mixed_plain.py", kind, cwd=tmp_path)
    assert "matches the reference" in output
    assert WHOLE not in output
