import json
import os
import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

from lightning_hetero.plain import DistributedTrainer, TrainingConfig, quick_start
from support.plain import Factory, InTurn, Noise
from support.processes import ROOT, run_python

CONFIG = TrainingConfig(6, 0.1, 2, gradient_clipping=0.5, checkpoint_interval=2, num_gpu_workers=0, num_cpu_workers=2)


def one_process(steps):
    factory, loader, results = Factory(), InTurn(), []
    optimizer = factory.create_optimizer(model := factory.create_model(), CONFIG)
    for _ in range(steps):
        inputs, targets = loader.get_batch(12, "cpu")
        optimizer.zero_grad()
        (loss := factory.create_criterion()(outputs := model(inputs), targets)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        results += [loss.item(), (outputs.argmax(1) == targets).float().mean().item()]
    return model.state_dict(), results


def test_two_calls_of_train_match_one_process():
    trainer, calls = DistributedTrainer(Factory(), InTurn(), CONFIG), []
    results = trainer.train(3) + trainer.train(4, lambda number, result: calls.append((number, result, os.getpid())))
    weights, expected = one_process(7)
    torch.testing.assert_close(trainer.model.state_dict(), weights)
    assert [each[key] for each in results for key in ("avg_loss", "avg_accuracy")] == pytest.approx(expected, abs=1e-5)
    assert [(each["iteration"], each["num_workers"], each["devices_used"]) for each in results] == [
        (number, 2, ["cpu"]) for number in range(1, 8)
    ]
    assert calls == [(number, results[2 + number], os.getpid()) for number in range(1, 5)]


def test_checkpoints_go_on_with_the_same_random_batches(tmp_path):
    unbroken = DistributedTrainer(Factory(), Noise(), CONFIG)
    losses = [each["avg_loss"] for each in unbroken.train(5, checkpoint_path=tmp_path / "new/auto")]
    assert sorted(each.name for each in (tmp_path / "new").iterdir()) == ["auto_iter_2.pt", "auto_iter_4.pt"]
    assert len(set(losses)) == 5
    for path, steps in [("new/auto_iter_2.pt", 1), ("saved.pt", 2)]:
        trainer = DistributedTrainer(Factory(), Noise(), CONFIG)
        trainer.load_checkpoint(tmp_path / path)
        results = trainer.train(steps)
        trainer.save_checkpoint(tmp_path / "saved.pt")
    assert [each["avg_loss"] for each in results] == pytest.approx(losses[3:], abs=1e-5)
    torch.testing.assert_close(trainer.model.state_dict(), unbroken.model.state_dict())


def test_a_checkpoint_of_the_first_release_goes_on_with_the_same_batches():
    unbroken, trainer = DistributedTrainer(Factory(), Noise(), CONFIG), DistributedTrainer(Factory(), Noise(), CONFIG)
    unbroken.train(4)
    trainer.load_checkpoint(ROOT / "tests/stored/plain-1-2b9f8f7.pt")
    assert [each["iteration"] for each in trainer.train(2)] == [3, 4]
    torch.testing.assert_close(trainer.model.state_dict(), unbroken.model.state_dict())


def test_a_changed_learning_rate_applies_to_an_optimizer_that_has_state(capsys):
    trainer = DistributedTrainer(Factory(), InTurn(), replace(CONFIG))
    trainer.train(2)
    trainer.config.learning_rate = 0
    assert trainer.train(2)[-1]["learning_rate"] == 0
    torch.testing.assert_close(trainer.model.state_dict(), one_process(2)[0])
    assert capsys.readouterr().out.count("and not the saved [0.1]") == 1


def test_with_no_number_it_trains_for_its_epochs():
    assert len(DistributedTrainer(Factory(), Noise(), CONFIG).train()) == 17


def test_the_loss_scale_and_training_mode_outlast_an_evaluation(tmp_path):
    trainer = DistributedTrainer(Factory(), Noise(), replace(CONFIG, use_mixed_precision=True))
    trainer.train(2)
    trainer.model.eval()
    trainer.train(3)
    trainer.save_checkpoint(tmp_path / "saved.pt")
    assert torch.load(tmp_path / "saved.pt")["scaler"]["_growth_tracker"] == 5
    assert all(each.training for each in trainer.model.modules())


def test_the_callback_cannot_save_stale_weights_and_the_steps_so_far_are_kept(tmp_path):
    trainer = DistributedTrainer(Factory(), InTurn(), CONFIG)
    with pytest.raises(RuntimeError, match="on the workers until `train` returns"):
        trainer.train(50, lambda *_: trainer.save_checkpoint(tmp_path / "best.pt"))
    assert not (tmp_path / "best.pt").exists()
    trainer.save_checkpoint(tmp_path / "saved.pt")
    saved = torch.load(tmp_path / "saved.pt")
    assert saved["iteration"] > 0
    torch.testing.assert_close(saved["model_state_dict"], one_process(saved["iteration"])[0])


def test_what_cannot_be_pickled_is_named():
    loader = Noise()
    loader.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"loader\.lock, a _thread.lock, cannot be pickled"):
        DistributedTrainer(Factory(), loader, CONFIG).train(1)


def test_the_run_keeps_a_record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DistributedTrainer(Factory(), Noise(), CONFIG).train(5)
    (path,) = (tmp_path / "lightning_logs").iterdir()
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert sum(each["steps"] for each in lines if each["kind"] == "spell") == 5
    assert (lines[-1]["kind"], lines[-1]["error"]) == ("end", None)


def test_a_script_with_no_guard_runs_once(tmp_path):
    (tmp_path / "train.py").write_text(
        "from lightning_hetero.plain import quick_start\nfrom support.plain import Factory, Noise\n"
        "print('steps:', len(quick_start(Factory(), Noise(), num_iterations=3).train()))\n"
    )
    assert run_python("train.py", cwd=tmp_path, env={"PYTHONPATH": str(ROOT / "tests")}).count("steps: 3") == 1


def test_gpu_workers_beyond_those_present_are_left_out(capsys):
    DistributedTrainer(Factory(), Noise(), TrainingConfig(num_gpu_workers=99))
    assert "num_gpu_workers is 99, but there are GPUs for" in capsys.readouterr().err


def test_bad_input_is_refused_before_any_worker_starts(tmp_path):
    with pytest.raises(ValueError, match="batch_size must be a whole number, above 0"):
        TrainingConfig(batch_size=0)
    with pytest.raises(TypeError, match="data_loader has no get_batch or get_dataset_size"):
        quick_start(Factory(), [])
    trainer = DistributedTrainer(Factory(), Noise(), CONFIG)
    with pytest.raises(ValueError, match="num_iterations must be"):
        trainer.train(2.5)
    torch.save(trainer.model.state_dict(), tmp_path / "weights.pt")
    with pytest.raises(ValueError, match="is not a DistributedTrainer's checkpoint"):
        trainer.load_checkpoint(tmp_path / "weights.pt")
    trainer.save_checkpoint(tmp_path / "saved.pt")
    trainer.model.append(nn.Linear(3, 3))
    with pytest.raises(ValueError, match="do not match the factory's model"):
        trainer.load_checkpoint(tmp_path / "saved.pt")
