import sys

import lightning.pytorch.cli  # noqa: F401
import pytest

from lightning_hetero.lightning.recovery import rescue


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["train.py", "fit", "-c", "a b.yaml"], "python train.py fit -c 'a b.yaml' --ckpt_path /new.ckpt"),
        (["train.py", "fit", "--ckpt_path", "old", "--seed=1"], "python train.py fit --seed=1 --ckpt_path /new.ckpt"),
        (["train.py", "fit", "--ckpt_path=old"], "python train.py fit --ckpt_path /new.ckpt"),
        (["train.py", "--lr", "1"], "trainer.fit(..., ckpt_path='/new.ckpt')"),
    ],
)
def test_the_command_to_resume(monkeypatch, arguments, expected):
    monkeypatch.setattr(sys, "argv", arguments)
    assert rescue.resume_command("/new.ckpt") == expected
