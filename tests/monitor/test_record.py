import math
import os
import shutil
import time
import traceback
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LearningRateFinder
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import default_collate

from hetero_cli import record as reader
from hetero_cli import runs
from lightning_hetero.balance.balancer import Balancer
from lightning_hetero.balance.plan import Plan
from lightning_hetero.monitor import record as writer
from lightning_hetero.monitor import recorder
from lightning_hetero.monitor.clock import Timing
from lightning_hetero.monitor.step_timing import StepTiming
from lightning_hetero.monitor.table import RankLabel
from support.models import Net, samples
from support.records import latest, read, spell, started


def test_the_reader_knows_the_writers_format():
    assert reader.FORMAT == writer.FORMAT
    assert reader.SILENCE > 3 * writer.HEARTBEAT


def test_a_silent_run_has_heartbeats_until_it_ends(tmp_path):
    with mock.patch.object(writer, "HEARTBEAT", 0.02):
        (record := writer.RecordWriter(lambda: tmp_path)).add(writer.heartbeat())
        while latest(tmp_path).read_text().count("heartbeat") < 4:
            time.sleep(0.01)
        record.end(None)
        time.sleep(0.1)
    assert '"end"' in latest(tmp_path).read_text().splitlines()[-1]


@pytest.mark.parametrize(
    ("is_old", "changes", "state"),
    [
        (False, {"host": "elsewhere"}, "running"),
        (True, {"host": "elsewhere"}, "died"),
        (True, {}, "running"),
        (True, {"pid": 2**22 + 1}, "died"),
        (True, {"started": 1000.0}, "died"),  # This process only has the same number.
    ],
)
def test_a_run_has_died_if_it_is_silent_and_its_process_is_not_here(tmp_path, is_old, changes, state):
    started(tmp_path)
    # Times are rounded, so a new record's age may be just below 0.
    with mock.patch.object(reader, "SILENCE", -1 if is_old else 600):
        found = reader.read(shutil.copy(latest(tmp_path), tmp_path / "copy"))
        vars(found).update(changes)
        assert found.state == state


def test_the_latest_run_is_one_that_is_running_or_else_the_last_to_end(tmp_path):
    long, short = started(tmp_path / "real/z"), started(tmp_path / "real/a")
    os.symlink(tmp_path / "real", link := tmp_path / "logs")
    (tmp_path / "project").mkdir()
    os.symlink(link, tmp_path / "project/lightning_logs")
    os.symlink(tmp_path, tmp_path / "real/loop")
    short.end(None)
    assert [(run.path.parent.name, run.state) for run in runs.find(tmp_path / "project")] == [
        ("z", "running"),
        ("a", "finished"),
    ]
    time.sleep(0.01)
    long.end(None)
    assert latest(tmp_path / "project").parent.name == "z"


def test_another_ranks_traceback_is_cut_to_its_error(tmp_path):
    try:
        try:
            {}["key"]
        except KeyError as first:
            raise ValueError("bad sample\nof two lines") from first
    except ValueError:
        started(tmp_path).end(RuntimeError(f"rank 1 failed:\n{traceback.format_exc().rstrip()}"))
    assert read(tmp_path).error == "rank 1 failed: ValueError: bad sample\nof two lines"


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(200, 900), st.integers(1, 50))
def test_a_long_record_stays_small_and_loses_no_sample(tmp_path_factory, ranks, spells, churn):
    folder, total = tmp_path_factory.mktemp("record"), 0
    with mock.patch.object(writer, "LARGEST", 100_000):
        record = started(folder, 0)
        for number in range(1, spells + 1):
            present = [f"{rank} host cpu" for rank in range(ranks + number // churn % 2)]
            record.add(spell(10 * number, present))
            record.add(writer.event("plan", f"number {number}"))
            total += 200 + 100 * len(present)
            assert latest(folder).stat().st_size <= 100_000
    found = read(folder)
    summary = found.summary()
    assert (summary["samples"], summary["step"], summary["backend"]) == (total, 10 * spells, "bridge")
    assert summary["estimated_gain_over_equal_split"] == pytest.approx(1.5)
    assert summary["ranks"][0]["ms_per_step"] == pytest.approx(dict(zip(reader.PARTS, (10, 60, 20, 10), strict=True)))
    assert [found.events[0]["text"], found.events[-1]["text"]] == ["number 1", f"number {spells}"]
    mean = sum(10 / number for number in range(1, spells + 1)) / spells
    assert sum(each.loss * each.steps for each in found.intervals) / (10 * spells) == pytest.approx(mean, rel=1e-4)


def test_the_writer_keeps_no_line_in_memory(tmp_path):
    record = started(tmp_path)
    tracemalloc.start()
    for number in range(1, 2001):
        record.add(spell(number))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < latest(tmp_path).stat().st_size / 10


def test_a_record_that_is_cut_off_anywhere_opens_with_its_whole_lines(tmp_path):
    started(tmp_path).end(None)
    whole = (path := latest(tmp_path)).read_bytes()
    for length in range(whole.index(b"\n"), len(whole) - 1):
        path.write_bytes(whole[:length])
        summary = read(tmp_path).summary()
        assert summary["samples"] == 400 * max(whole[: length + 1].count(b"\n") - 2, 0)
        assert summary["state"] == "running"


def test_a_full_disk_ends_the_record_and_nothing_else(tmp_path, capsys):
    record = started(tmp_path)
    (path := latest(tmp_path)).unlink()
    path.mkdir()
    record.add(spell(40))
    record.add(spell(50))
    assert capsys.readouterr().err.count("the run's record cannot be written") == 1


class Timed(Net):
    """A sample takes 2 ms on rank 0, and 6 on rank 1."""

    def training_step(self, batch):
        time.sleep(len(batch[0]) * (0.002, 0.006)[self.global_rank])
        self.log("<b>odd</b>", math.nan)
        self.log("seven", 7.0)
        return self.loss(batch) * 0 + 3


def test_a_fit_leaves_its_steps_in_its_log_folder(two_ranks):
    def scenario(rig):
        def collate(items):
            time.sleep(0.05 * (rig.rank == 0))
            return default_collate(items)

        trainer = rig.trainer([1, 3], logger=CSVLogger(rig.folder), max_epochs=1)
        with mock.patch.object(recorder, "_INTERVAL", 0.5):
            trainer.fit(Timed(), rig.loader(samples(640), 32, collate_fn=collate))
        rig.trainer("equal", logger=CSVLogger(rig.folder)).validate(Validated(), rig.loader(samples(8), 4))
        rig.trainer("equal", max_epochs=1).fit(Net(), rig.loader(samples(8), 4))

    class Validated(Net):
        def validation_step(self, batch):
            pass

    two_ranks.run(scenario)
    (path,) = two_ranks.folder.rglob("hetero-*")
    assert path.parent == two_ranks.folder / "lightning_logs/version_0"
    summary = (found := reader.read(path)).summary()
    assert (summary["state"], summary["step"], summary["samples"], summary["loss"]) == ("finished", 10, 640, 3)
    assert len(found.intervals) >= 4
    assert found.intervals[-1].metrics == {"<b>odd</b>": None, "seven": 7}
    assert [each["text"] for each in found.events if each["topic"] == "plan"] == ["the plan is [16, 48]"]
    assert [each["share"] for each in summary["ranks"]] == [0.25, 0.75]
    assert all(each["peak_megabytes"] > 100 for each in summary["ranks"])
    first, second = (each["ms_per_step"] for each in summary["ranks"])
    # Sleeps give lower bounds, however busy the machine is. The first fetch is not timed.
    assert first["loading"] >= 45 > second["loading"]
    assert second["compute"] >= 288
    assert first["waiting"] > second["waiting"]
    assert 0.6 < summary["estimated_gain_over_equal_split"] < 0.9, "this split is worse than an equal one"


def test_the_gains_follow_from_the_ranks_speeds(tmp_path):
    source = mock.Mock(step=1, writes=True, is_trial=False, metrics=dict, bytes_per_batch=float)
    recording, balancer = recorder.RunRecorder(source, (record := started(tmp_path, 0)).add), Balancer(40, [3, 1])
    recording.set_ranks([RankLabel(rank, "host", "cpu", "32-true") for rank in range(2)], [0, 1], "gloo", {})
    for _ in range(5):
        balancer.advance([0.3, 0.3], 0)
        recording.record(Plan((30, 10)), balancer, [StepTiming(size, Timing(0.3, 0), True) for size in (30, 10)])
    recording.flush()
    record.end(None)
    summary = read(tmp_path).summary()
    assert summary["estimated_gain_over_equal_split"] == pytest.approx(2, rel=0.1)
    assert summary["estimated_gain_over_fastest_device"] == pytest.approx(4 / 3, rel=0.1)


def test_the_last_validation_and_the_first_loss_that_is_no_number_are_recorded(two_ranks):
    class Diverging(Net):
        def training_step(self, batch):
            return self.loss(batch) + (math.inf if self.global_step else 0)

        def validation_step(self, batch):
            self.log("epoch number", float(self.current_epoch))

    def scenario(rig):
        with mock.patch.multiple(recorder, _INTERVAL=0, _INTERVAL_PER_RANK=0):
            loader = rig.loader(samples(16), 4)
            rig.trainer("equal", logger=CSVLogger(rig.folder)).fit(Diverging(), loader, loader)

    two_ranks.run(scenario)
    summary = read(two_ranks.folder).summary()
    assert (summary["metrics"], summary["loss"]) == ({"epoch number": 1}, None)
    assert summary["losses_not_finite"] == 3
    assert [each["step"] for each in summary["events"] if "the loss is inf" in each["text"]] == [2]


def test_the_tuners_steps_are_not_recorded(two_ranks):
    class Tunable(Net):
        lr = 0.1

    def scenario(rig):
        finder = LearningRateFinder(num_training_steps=3, update_attr=False)
        trainer = rig.trainer("equal", logger=CSVLogger(rig.folder), callbacks=finder, max_epochs=1)
        trainer.fit(Tunable(), rig.loader(samples(40), 4))
        return trainer.global_step

    steps, _ = two_ranks.run(scenario)
    (path,) = two_ranks.folder.rglob("hetero-*")
    assert (path.parent.name, reader.read(path).summary()["samples"]) == ("version_0", 8 * steps)


@pytest.mark.parametrize(
    ("hook", "trained"),
    [("setup", 0), ("on_validation_start", 0), ("on_before_backward", 0), ("on_train_epoch_end", 16)],
)
def test_a_fit_that_fails_says_why(two_ranks, hook, trained):
    def fail(*_, **__):
        raise KeyError("a missing key")

    def scenario(rig):
        loader = rig.loader(samples(16), 4)
        rig.trainer(enable_checkpointing=True, max_epochs=1).fit(Net(), loader)
        failing = type("Failing", (Net,), {hook: fail, "validation_step": lambda self, batch: None})
        rig.trainer(enable_checkpointing=True).fit(failing(), loader, loader)

    two_ranks.refuse(scenario, "a missing key")
    summary = read(two_ranks.folder).summary()
    assert (summary["state"], summary["error"], summary["samples"]) == ("failed", "KeyError: 'a missing key'", trained)
    assert len(runs.find(two_ranks.folder)) == 2


def test_the_record_has_the_finite_losses_all_metrics_the_owners_and_the_rounds(two_ranks):
    class Busy(Net):
        def training_step(self, batch):
            self.log_dict({f"metric {number}": 1.0 for number in range(20)})
            return self.loss(batch) * 0 + (math.inf if self.global_step == 1 else 3)

    def scenario(rig):
        for name, hetero in {"sharded": {"sharding": "optimizer"}, "local": {"local_steps": 2}}.items():
            trainer = rig.trainer([3, 1], hetero=hetero, logger=CSVLogger(rig.folder, name), max_epochs=1)
            with mock.patch.object(recorder, "_INTERVAL", 600):
                trainer.fit(Busy(), rig.loader(samples(32), 4))

    two_ranks.run(scenario)
    sharded, local = (read(two_ranks.folder / name).summary() for name in ("sharded", "local"))
    assert (sharded["loss"], sharded["losses_not_finite"], len(sharded["metrics"])) == (3, 1, 20)
    assert sum(each["optimizer_bytes"] for each in sharded["ranks"]) == sum(e.nbytes for e in Net().parameters())
    assert (sharded["steps_per_round"], local["steps_per_round"], local["ranks"][0]["optimizer_bytes"]) == (1, 2, None)
