import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import lightning as L
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from support.models import Counting, Net, fitted, samples
from support.processes import ROOT, Program
from support.records import read

FAULTY = ROOT / "tests/support/faulty.py"
PROMISE = 30


FAULTS = {
    "exception 1": ["RankFailure: rank 1 failed", "KeyError: 'the original cause'"],
    "exception 0 bridge": ["this was rank 0", "KeyError: 'the original cause'"],
    "SIGKILL 1 bridge": ["rank 1 was killed by SIGKILL"],
    "SIGKILL 0": ["rank 0 has gone"],
    "exit 1": ["rank 1 exited with code 0"],
    "hang 1 bridge": ["rank 1 stopped responding", "timeout="],
    "hang 0": ["rank 0 stopped responding"],
    "SIGSTOP 1": ["RankFailure: rank 1 stopped responding: it was frozen"],
    "SIGSTOP 1 bridge": ["RankFailure: rank 1 stopped responding: it was frozen"],
    "SIGSTOP 0": ["rank 0 stopped responding: it was frozen"],
    "import 1": ["rank 1 exited with code 1", "no such module on this rank"],
    "afterwards 1": ["rank 1 exited with code 7"],
    "alone 0": ["rank 1 exited with code 0", "on every rank"],
}


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    """Each fault's exit code and output. Most of a job's time is spent waiting, so two run at once."""

    def end(fault, folder):
        with Program(sys.executable, FAULTY, *fault.split(), cwd=folder) as program:
            program.wait_for("fault fired")
            if fault == "SIGSTOP 0":
                # No rank is above rank 0 to end it.
                program.wait_for(*FAULTS[fault], PROMISE)
                program.process.send_signal(signal.SIGCONT)
            # A hang becomes a fault only once the script's timeout of 5 s has passed.
            return program.finish(PROMISE + 5 * fault.startswith("hang")), program.output, folder

    # Each test waits for its own job only, so that the time limit is not one for all of them.
    with ThreadPoolExecutor(2) as threads:
        yield {fault: threads.submit(end, fault, tmp_path_factory.mktemp("fault")) for fault in FAULTS}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_ends_the_job_and_is_named(endings, fault):
    code, output, _ = endings[fault].result()
    assert code != 0
    assert all(phrase in output for phrase in FAULTS[fault]), output


def test_the_record_names_another_ranks_error_and_shows_that_rank_0_has_died(endings):
    found = read(endings["exception 1"].result()[2])
    assert found.error == "rank 1 failed: KeyError: 'the original cause'"
    assert (found.events[-1]["topic"], found.events[-1]["text"]) == ("error", found.error)
    assert "rank 1 was killed by SIGKILL" in read(endings["SIGKILL 1 bridge"].result()[2]).error
    with mock.patch("hetero_cli.record.SILENCE", 0):
        assert read(endings["SIGKILL 0"].result()[2]).state == "died"


@pytest.mark.parametrize("fault", [each for each in FAULTS if each.split()[0] not in ("import", "afterwards", "alone")])
def test_a_survivor_saves_a_checkpoint_that_leads_to_the_unbroken_run(endings, two_ranks, fault):
    def scenario(rig):
        trainer = rig.trainer(max_steps=6)
        resume = None if rig.reference else folder / "interrupted.ckpt"
        return fitted(trainer, model := Counting(), rig.loader(samples(800), 4), ckpt_path=resume), model.count

    _, output, folder = endings[fault].result()
    assert output.count("has saved a checkpoint. To resume: trainer.fit(..., ckpt_path=") == 1, output
    assert torch.load(folder / "interrupted.ckpt")["global_step"] == 3
    two_ranks.match_reference(scenario)


@pytest.mark.parametrize(("fault", "shares"), [("exception", [1, 1]), ("SIGKILL", [1, 0]), ("SIGKILL", [1, 1])])
def test_the_live_ranks_put_a_sharded_state_together_or_save_the_weights(two_ranks, tmp_path, fault, shares):
    def scenario(rig):
        resume = None if rig.reference else folder / "interrupted.ckpt"
        return fitted(rig.trainer(max_steps=6), Counting(), rig.loader(samples(800), 4), ckpt_path=resume)

    (folder := tmp_path / "job").mkdir()
    with Program(sys.executable, FAULTY, fault, 1, cwd=folder, env={"SHARES": str(shares)}) as program:
        program.wait_for("fault fired")
        assert program.finish(PROMISE) != 0
        output = program.output
    saved = {each.name: torch.load(each) for each in folder.rglob("*.ckpt")}
    assert list(folder.rglob(".shards*")) == []
    if (fault, shares) == ("SIGKILL", [1, 1]):
        assert saved.keys() == {"interrupted-weights.ckpt", "on_exception-weights.ckpt"}, output
        assert all(each["global_step"] == 3 and "optimizer_states" not in each for each in saved.values())
        assert "resume from the last whole checkpoint" in output
    else:
        assert saved.keys() == {"interrupted.ckpt", "on_exception.ckpt"}, output
        torch.testing.assert_close(*(each["optimizer_states"][0]["state"] for each in saved.values()))
        two_ranks.match_reference(scenario)


@pytest.mark.parametrize("fault", ["Ctrl-C", "Ctrl-C-in-update"])
def test_after_ctrl_c_a_callback_saves_the_whole_of_a_sharded_state(tmp_path, fault):
    with Program(sys.executable, FAULTY, fault, 1, cwd=tmp_path, env={"SHARES": "[1, 1]"}) as program:
        program.wait_for("fault fired")
        assert program.finish(PROMISE) != 0
        assert "Detected KeyboardInterrupt" in program.output
    saved = torch.load(tmp_path / "on_exception.ckpt")
    # Lightning counts a step once the optimizer has returned, so a step that was finished for Ctrl-C is not counted.
    assert saved["global_step"] == 3
    trainer = L.Trainer(accelerator="cpu", max_steps=3 + (fault != "Ctrl-C"), barebones=True)
    trainer.fit(model := Counting(), DataLoader(samples(800), 8))
    torch.testing.assert_close(saved["state_dict"], model.state_dict())
    torch.testing.assert_close(saved["optimizer_states"][0]["state"], trainer.optimizers[0].state_dict()["state"])
    assert list(tmp_path.rglob(".shards*")) == []


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_to_the_whole_process_group_spares_the_loaders_workers(tmp_path, name):
    with Program(sys.executable, FAULTY, "slow", 0, cwd=tmp_path) as program:
        program.wait_for("fault fired")
        os.killpg(program.process.pid, getattr(signal, name))
        assert program.finish(PROMISE) == 128 + signal.SIGTERM, program.output
        assert "Traceback" not in program.output
        assert "exited with code" not in program.output
    assert torch.load(tmp_path / "interrupted.ckpt")["global_step"] in (4, 5)


HANGUP = """
import os, pty, signal
from lightning_hetero.launchers.hangup import hangup_as_sigterm

terminal, own = pty.openpty()
os.dup2(own, 1)
os.close(terminal)
for before, expected in [(signal.SIG_IGN, []), (signal.SIG_DFL, [signal.SIGTERM])]:
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    signal.signal(signal.SIGHUP, before)
    with hangup_as_sigterm():
        signal.raise_signal(signal.SIGHUP)
    assert (received, signal.getsignal(signal.SIGHUP)) == (expected, before)
print("This would raise on the closed terminal.", flush=True)
"""


def test_a_hangup_is_ignored_under_nohup_and_otherwise_leaves_printing_possible(tmp_path):
    with Program(sys.executable, "-c", HANGUP, cwd=tmp_path) as program:
        assert program.finish() == 0, program.output


def test_sigterm_on_one_rank_stops_all_at_one_step_with_a_whole_checkpoint(tmp_path):
    with Program(sys.executable, FAULTY, "SIGTERM", 1, cwd=tmp_path) as program:
        program.wait_for("fault fired")
        assert program.finish(PROMISE) == 128 + signal.SIGTERM, program.output
        assert "rank 1 received SIGTERM" in program.output
        assert program.output.count("To resume: trainer.fit(..., ckpt_path=") == 1
    for name in ("interrupted.ckpt", "on_exception.ckpt"):
        checkpoint = torch.load(tmp_path / name)
        assert (checkpoint["global_step"], len(checkpoint["hetero"]["user_state"]["ranks"])) == (4, 2)


@pytest.mark.parametrize(("send", "backend"), [(os.killpg, "gloo"), (os.kill, "bridge")], ids=["terminal", "rank 0"])
def test_ctrl_c_leaves_no_process_even_while_a_rank_is_stuck(tmp_path, send, backend):
    with Program(sys.executable, FAULTY, "wait", 1, backend, cwd=tmp_path) as program:
        program.wait_for("fault fired")
        members = program.members()
        assert len(members) == 5, "two ranks, their loaders' workers and the agent"
        listening = [
            each for member in members for each in member.net_connections() if each.status == psutil.CONN_LISTEN
        ]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
        send(program.process.pid, signal.SIGINT)
        assert program.finish(PROMISE) != 0
        assert "Detected KeyboardInterrupt" in program.output


def test_a_run_that_is_refused_at_its_start_leaves_no_group_open(two_ranks):
    def scenario(rig):
        with pytest.raises(ValueError, match="global_batch_size"):
            rig.trainer(hetero={"global_batch_size": 8 + rig.rank}).fit(Net(), rig.loader(samples(29), 4))
        return len(torch.distributed.distributed_c10d._world.pg_map)

    assert two_ranks.run(scenario) == [1, 1]


@pytest.mark.parametrize("moment", ["after a step", "in a sum"])
def test_an_error_on_every_rank_can_be_caught_and_the_ranks_go_on(ranks, moment):
    class Pruned(Net):
        def on_train_batch_end(self, *_):
            if moment == "in a sum" and self.trainer.world_size > 1 and self.global_rank == 0:
                self.trainer.strategy.run.world.reduce_in_background(torch.ones(3, device=self.device), 0)
            raise StopAsyncIteration

    def scenario(rig):
        with pytest.raises(StopAsyncIteration):
            rig.trainer().fit(Pruned(), rig.loader(samples(29), 4))
        assert len(torch.distributed.distributed_c10d._world.pg_map) <= 1, "only the default group stays open"
        torch.manual_seed(1)
        return fitted(rig.trainer(), Net(), rig.loader(samples(29), 4))

    ranks.match_reference(scenario)


def test_with_local_steps_the_survivor_of_a_kill_saves_a_checkpoint_that_resumes(tmp_path, two_ranks):
    os.environ["LOCAL_STEPS"] = "8"
    with Program(sys.executable, FAULTY, "SIGKILL", 1, cwd=tmp_path) as program:
        assert program.finish(PROMISE + 30) != 0
        assert program.output.count("has saved a checkpoint") == 1, program.output
    assert torch.load(tmp_path / "interrupted.ckpt")["global_step"] in (3, 4)

    def scenario(rig):
        trainer, model = rig.trainer(max_steps=12, hetero={"local_steps": 8}), Counting()
        trainer.fit(model, rig.loader(samples(800), 4), ckpt_path=tmp_path / "interrupted.ckpt")
        return model.count

    assert two_ranks.run(scenario) == [12, 12]
