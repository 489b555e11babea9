"""Real Ray, on nodes with 2, 1 and 1 CPUs that share no disk. The functions inside the tests run in a driver."""

import csv
import json
import os
import re
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger

from lightning_hetero import HeteroStrategy, RayCluster
from lightning_hetero.base.errors import RankFailure
from support import nccl, rays
from support.console import Console
from support.faults import Fault, Faults, Stateful
from support.lan import Lan, need_namespaces
from support.models import Net, fitted, samples, weights
from support.processes import ROOT
from support.rig import Rig

pytestmark = pytest.mark.external

CLIENT = f"ray://{rays.HEAD}:10001"


@pytest.fixture(scope="module")
def lan():
    need_namespaces()
    with Lan() as lan:
        yield lan


@pytest.fixture(scope="module")
def credentials(lan):
    with rays.running(lan) as environment:
        yield environment


@pytest.fixture(scope="module")
def head(lan, credentials):
    """A driver on the head node."""
    with ExitStack() as stack:
        yield (console := Console(stack, lan, lan.hosts[0], credentials))
        console.end()
    assert_given_back(lan)


def assert_given_back(lan):
    lan.wait_until_quiet("remote.worker")
    lan.wait_until_quiet("ray::AgentActor")
    assert not [each for host in lan.hosts for each in (host.files / "tmp").glob("hetero-*")]


def on_ray(rig, cluster, split="lopsided", backend=None, **options):
    if rig.reference:
        return rig.trainer(**options)
    shares = {"lopsided": [3, 1, 0, 2][: rig.size], "measured": None}[split]
    strategy = HeteroStrategy(shares=shares, cluster=cluster, process_group_backend=backend)
    return rig.trainer(split, strategy=strategy, accelerator="hetero", devices="auto", **options)


def match(console, size, scenario, tmp_path, **tolerance):
    result = console.run(lambda: Rig(size, Path.cwd()).play(scenario))
    torch.testing.assert_close(result, Rig(size, tmp_path, reference=True).play(scenario), **tolerance)


def seats(trainer):
    """Each rank's host, node, local rank and process."""
    own = (socket.gethostname(), trainer.node_rank, trainer.local_rank, os.getpid())
    torch.distributed.all_gather_object(everyone := [None] * trainer.world_size, own)
    return everyone


class Scored(Net):
    def validation_step(self, batch):
        self.log("loss", self.loss(batch))

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def on_fit_start(self):
        if torch.distributed.is_initialized():
            self.seats, self.backend = seats(self.trainer), torch.distributed.get_backend()


def test_nodes_of_2_1_and_1_ranks_match_the_reference_on_both_backends(head, tmp_path):
    def scenario(rig):
        found, models = [], []
        data, held_out = rig.loader(samples(53), 3, True), rig.loader(samples(13, 1), 2)
        for backend, split in ((None, "measured"), ("gloo", "lopsided")):
            best = ModelCheckpoint(rig.folder / split, monitor="loss")
            cluster = RayCluster(cpus_per_worker=1)
            trainer = on_ray(rig, cluster, split, backend, enable_checkpointing=True, callbacks=best)
            torch.manual_seed(0)
            models.append(model := Scored())
            trainer.fit(model, data, held_out)
            found += [{name: each.clone() for name, each in weights(model).items()}, trainer.global_step]
            found += [dict(trainer.callback_metrics), torch.load(best.best_model_path)["state_dict"]]
            found += [trainer.test(dataloaders=held_out, ckpt_path="best"), torch.cat(trainer.predict(model, held_out))]
        found.append(fitted(on_ray(rig, cluster, max_epochs=3), Scored(), data, ckpt_path=best.best_model_path))
        if not rig.reference:
            assert [model.backend for model in models] == ["bridge", "gloo"]
            assert models[0].seats == models[1].seats
            places = [("alpha", 0, 0), ("alpha", 0, 1), ("beta", 1, 0), ("gamma", 2, 0)]
            assert [seat[:3] for seat in model.seats] == places
            assert (trainer.world_size, trainer.num_nodes) == (4, 3)
        return found

    match(head, 4, scenario, tmp_path)
    assert "gamma  cpu" in head.output


def test_logs_and_checkpoints_are_on_the_drivers_disk_as_they_are_written(head, lan):
    def job():
        from mlflow import MlflowClient
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        class Watched(CSVLogger):
            def after_save_checkpoint(self, callback):
                seen.append((torch.load(callback.best_model_path)["global_step"], len(losses(self.log_dir))))

        class Illustrated(Scored):
            def on_validation_end(self):
                self.loggers[1].experiment.add_histogram("bias", self.layers[0].bias, self.global_step)
                self.loggers[2].experiment.log_text(self.loggers[2].run_id, "hello", "note.txt")

        def losses(folder):
            with Path(folder, "metrics.csv").open() as file:
                return [float(row["loss"]) for row in csv.DictReader(file) if row.get("loss")]

        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        rig, seen = Rig(4, Path.cwd()), []
        loggers = [Watched("csv"), TensorBoardLogger("board"), MLFlowLogger(save_dir="mlruns", log_model=True)]
        options = {"logger": loggers, "enable_checkpointing": True, "enable_progress_bar": True}
        trainer = on_ray(rig, RayCluster(cpus_per_worker=1), num_sanity_val_steps=0, **options)
        trainer.fit(Illustrated(), rig.loader(samples(24), 2), rig.loader(samples(9), 2))
        assert seen == [(3, 1), (6, 2)]
        board = EventAccumulator(loggers[1].log_dir, {"histograms": 0}).Reload()
        client, run = MlflowClient("file:mlruns"), loggers[2].run_id
        assert [each.value for each in board.Scalars("loss")] == pytest.approx(losses(loggers[0].log_dir))
        assert [each.value for each in client.get_metric_history(run, "loss")] == losses(loggers[0].log_dir)
        assert len(board.Histograms("bias")) == 2
        assert {each.path for each in client.list_artifacts(run)} == {"note.txt", "epoch=1-step=6"}
        assert client.get_run(run).info.status == "FINISHED"

    head.run(job)
    assert "Epoch 1: 100%" in head.output
    assert not [each for host in lan.hosts[:3] for each in (host.files / f"{host.name}-node").iterdir()]


def test_a_model_of_several_pieces_travels_both_ways(head):
    def job():
        class Large(Net):
            def __init__(self):
                super().__init__()
                self.large = torch.nn.Parameter(torch.arange(3.0 * 2**20))

            def training_step(self, batch):
                return self.loss(batch) + self.large.sum()

        rig, model = Rig(4, Path.cwd()), Large()
        on_ray(rig, RayCluster(cpus_per_worker=1), max_steps=1).fit(model, rig.loader(samples(8), 2))
        torch.testing.assert_close(model.large.data, Large().large.data * 0.999 - 0.1)

    head.run(job)


@pytest.mark.parametrize("accelerator", ["hetero", "auto"])
def test_a_driver_with_no_gpu_keeps_the_loss_scaler_on(head, accelerator):
    def job():
        rig = Rig(4, Path.cwd())
        strategy = HeteroStrategy(cluster=RayCluster(cpus_per_worker=1))
        trainer = rig.trainer("equal", strategy=strategy, accelerator=accelerator, devices=1, precision="16-mixed")
        trainer.fit(Net(), rig.loader(samples(24), 2))
        return trainer.precision_plugin.state_dict()

    state = head.run(job)
    assert (state["scale"], state["_growth_tracker"]) == (65536, 6)


def test_the_users_own_modules_reach_the_workers(head):
    (head.folder / "mine").mkdir()
    (head.folder / "mine/__init__.py").write_text("")
    (head.folder / "mine/scale.json").write_text("0.25")
    (head.folder / "late.py").write_text("OFFSET = 2\n")
    (head.folder / "mine/model.py").write_text(
        "import json, pathlib\n"
        "from support.models import Net\n"
        "class Mine(Net):\n"
        "    def test_step(self, batch):\n"
        "        import late\n"
        "        scale = json.loads(pathlib.Path(__file__).with_name('scale.json').read_text())\n"
        "        self.log('found', late.OFFSET + scale)\n"
    )

    def job():
        from mine.model import Mine

        rig = Rig(4, Path.cwd())
        return on_ray(rig, RayCluster(cpus_per_worker=1), "measured").test(Mine(), rig.loader(samples(16), 2))

    assert head.run(job) == [{"found": 2.25}]
    (head.folder / "mine/scale.json").write_text("0.5")
    assert head.run(job) == [{"found": 2.5}]


def test_a_workers_exception_is_raised_in_the_driver_and_everything_is_given_back(head, lan):
    def job():
        class Broken(Net):
            def training_step(self, batch):
                return self.loss(batch) * {0: 1, 1: 1, 3: 1}[self.global_rank]

        rig = Rig(4, Path.cwd())
        with pytest.raises(KeyError) as caught:
            on_ray(rig, RayCluster(cpus_per_worker=1)).fit(Broken(), rig.loader(samples(16), 2))
        return str(caught.value.__cause__)

    remote = head.run(job)
    assert remote.startswith("on rank 2, on beta")
    assert "in training_step" in remote
    assert_given_back(lan)


def test_requests_that_cannot_be_met_on_a_ray_that_the_user_started(head, lan):
    def job():
        import ray

        def refused(kind, **request):
            with pytest.raises(kind) as caught:
                on_ray(Rig(1, Path.cwd()), RayCluster(**request), "measured").fit(
                    Net(), Rig(1, None).loader(samples(8), 2)
                )
            return str(caught.value)

        ray.init("auto")
        errors = [refused(RuntimeError, workers={"cuda": 2}), refused(ConnectionError, address="beta:6379")]
        ray.util.placement_group([{"CPU": 2}], name="another job's").wait(30)
        errors.append(refused(TimeoutError, workers={"cpu": 4}, placement_timeout=3))
        states = sorted(
            each["state"] for each in ray.util.placement_group_table().values() if each["state"] != "REMOVED"
        )
        (older := Path("/tmp") / os.environ["HOME"].split("/")[2] / "older/lightning-2.4.0.dist-info").mkdir(
            parents=True
        )
        (older / "METADATA").write_text("Name: lightning\nVersion: 2.4.0\n")
        errors.append(refused(RuntimeError, runtime_env={"env_vars": {"PYTHONPATH": str(older.parent)}}))
        assert ray.is_initialized()
        ray.shutdown()
        return errors, states

    (gpus, elsewhere, busy, older), states = head.run(job)
    assert "needed GPU=2, available GPU=0" in gpus
    assert f"already connected to the Ray at {rays.HEAD}:6379" in elsewhere
    assert "needed CPU=4, available CPU=2" in busy
    assert states == ["CREATED"]
    assert f"lightning is {L.__version__} on the driver but 2.4.0 on beta (10.9.0.2), gamma (10.9.0.3)" in older
    assert "2 of 3 workers will train" in head.output


def test_the_users_own_connection_is_used_and_may_be_shut_down(head, lan):
    (head.folder / "sent").mkdir()
    (head.folder / "sent/value.txt").write_text("7")

    def job():
        import ray

        class Reading(Net):
            def test_step(self, batch):
                self.log("value", float(Path("value.txt").read_text()))

        rig, found = Rig(1, Path.cwd()), []
        for address in ("auto", CLIENT):
            ray.init(address, runtime_env={"working_dir": "sent"})
            found += on_ray(rig, RayCluster(address, workers=1)).test(Reading(), rig.loader(samples(4), 4))
            assert ray.is_initialized()
            ray.shutdown()
        return found

    assert head.run(job) == [{"value": 7}] * 2
    assert_given_back(lan)


def test_rank_0_killed_the_next_cut_off_as_it_saves_and_a_node_that_joins(head, lan, credentials, tmp_path):
    # The link comes back when the others have gone on, and the rank then tries to finish its file.
    unplugged = "ip link set eth0 down; (sleep 19; ip link set eth0 up) > /dev/null 2>&1 &"
    faults, folder = (Fault("forward", 0, 2), Fault("checkpoint", 0, 8, unplugged)), lan.folder

    def scenario(rig):
        callback, best = Faults(folder, *faults, whole_again={3: 3, 9: 4}), ModelCheckpoint(rig.folder / "kept")
        options = {"callbacks": [callback, best], "enable_checkpointing": True, "sync_batchnorm": not rig.reference}
        # A driver on a node would have rank 0 come back to that node.
        trainer = on_ray(rig, cluster := RayCluster(CLIENT), "measured", max_epochs=3, **options)
        found = fitted(trainer, Stateful(), rig.loader(samples(93), 4, True), rig.loader(samples(29, 1), 2))
        assert rig.reference or (callback.fired(), callback.sizes[8], trainer.world_size) == ([True, True], 2, 4)
        cluster.close()
        return found, {each.name: torch.load(each)["state_dict"] for each in (rig.folder / "kept").iterdir()}

    def start_node():
        while not over.wait(0.2):
            if Faults(folder, *faults).fired()[1]:
                return stack.enter_context(rays.node(lan.hosts[3], credentials))
        return None

    with ExitStack() as stack:
        over, starter = threading.Event(), threading.Thread(target=start_node)
        starter.start()
        try:
            match(head, 3, scenario, tmp_path, rtol=1e-4, atol=1e-5)
        finally:
            over.set()
            starter.join()
    assert "rank 0 on beta has not answered for 15 s" in head.output
    assert all(f"on {host} is joining" in head.output for host in ("alpha", "beta", "laptop"))
    assert_given_back(lan)


def test_a_gpu_worker_joins_other_machines_over_nccl(head, lan, tmp_path):
    variables = {"STANDIN_NCCL": str(log := lan.folder / "breaches"), "STANDIN_NCCL_EVERYWHERE": "1"}
    cluster = {"runtime_env": {"env_vars": variables | {"HETERO_ENCRYPT": "0"}}}

    def scenario(rig):
        faults, ours = Faults(tmp_path, Fault("reduction", 1, 2), whole_again={4: 3}), RayCluster(**cluster)
        final = fitted(on_ray(rig, ours, callbacks=faults), Net(), rig.loader(samples(96), 4, True))
        assert rig.reference or (faults.fired(), min(faults.sizes), faults.sizes[-1]) == ([True], 2, 3)
        ours.close()
        return final

    match(head, 3, scenario, tmp_path)
    assert "global batch of 12, over nccl" in head.output
    assert nccl.breaches(log) == set()


def test_a_weak_link_sits_out_and_too_few_workers_stop_with_a_checkpoint(head, lan, tmp_path):
    class Wide(Net):
        def __init__(self):
            super().__init__()
            self.wide = torch.nn.Parameter(torch.zeros(1 << 16))

        def training_step(self, batch):
            time.sleep(0.004 * len(batch[0]) * getattr(self.trainer.strategy, "has_driver", 0))
            return self.loss(batch) + self.wide.sum()

        def validation_step(self, batch):
            if (self.trainer.world_size, self.global_rank) == (2, 0):
                os.kill(os.getpid(), signal.SIGKILL)

        def on_validation_epoch_end(self):
            self.wide.data += not self.trainer.sanity_checking

        def val_dataloader(self):
            return torch.utils.data.DataLoader(samples(8), 2)

    def job():
        rig = Rig(3, Path.cwd())
        torch.manual_seed(0)
        with pytest.raises(RankFailure, match=r"Only 1 worker.* left, and min_workers is 2") as caught:
            on_ray(rig, RayCluster(min_workers=2), "measured", max_epochs=30, reviews=True).fit(
                Wide(), rig.loader(samples(93), 4, True)
            )
        return str(caught.value)

    def resume(rig, **options):
        return fitted(rig.trainer(max_steps=steps + 5), Wide(), rig.loader(samples(93), 4, True), **options)

    gamma = lan.hosts[2]
    gamma.sh("tc qdisc add dev eth0 root tbf rate 20mbit burst 16kb latency 400ms")
    try:
        message = head.run(job)
    finally:
        gamma.sh("tc qdisc del dev eth0 root")
    assert re.search(
        r"trying a few steps without rank 2 \(cpu on gamma\)\. Rank 2 needs .* ms .* and its link .* ms", head.output
    )
    assert head.output.count("trying a few steps") == 1
    advice = r"bound by the link between nodes\. .* for 0\.26 MB .*compression=\"bf16\"\) would send 0\.13 MB"
    assert len(re.findall(advice, head.output)) == 1, head.output
    assert message.endswith(f"trainer.fit(..., ckpt_path='{lan.disk}/project/interrupted.ckpt')")
    steps = torch.load(path := head.folder / "interrupted.ckpt")["global_step"]
    resumed = Rig(1, tmp_path).play(lambda rig: resume(rig, ckpt_path=path))
    torch.testing.assert_close(resumed, Rig(3, tmp_path, reference=True).play(resume), rtol=1e-4, atol=1e-4)
    assert_given_back(lan)


def test_lightning_cli_from_yaml_on_a_machine_outside_the_cluster(lan, credentials):
    laptop = lan.hosts[3]
    config = ROOT / "examples/cluster.yaml"
    options = ["--trainer.strategy.cluster.address", CLIENT, "--trainer.strategy.cluster.workers", '{"cpu": 2}']
    with laptop.python(ROOT / "examples/cli.py", "fit", "--config", config, *options, env=credentials) as program:
        assert program.finish(200) == 0, program.output
        assert "1  alpha  cpu" in program.output
    (logs,) = (laptop.files / "lightning_logs").iterdir()
    assert CLIENT in (logs / "config.yaml").read_text()
    assert len(list(logs.glob("checkpoints/*.ckpt"))) == 1
    assert_given_back(lan)


def test_a_cluster_that_cannot_be_used_is_an_error_and_never_a_local_run(lan, credentials):
    def refusals(*addresses):
        import ray

        found = []
        for address in addresses:
            with pytest.raises(ConnectionError) as caught:
                on_ray(Rig(1, Path.cwd()), RayCluster(address)).fit(Net(), Rig(1, None).loader(samples(8), 2))
            found.append(str(caught.value))
            assert not ray.is_initialized()
        return found

    with ExitStack() as stack:
        console = Console(stack, lan, lan.hosts[3], credentials | {"RAY_AUTH_TOKEN": "another"})
        absent, *wrong_token = console.run(lambda: refusals("ray://beta:10001", "alpha:6379", CLIENT))
        console.end()
    assert "Tried port 10001 of beta (Connection refused)" in absent
    assert all("ray get-auth-token" in each for each in wrong_token)
    check = "from contextlib import ExitStack; from lightning_hetero.launchers.ray.connection import connect\n"
    check += "connect('alpha:6379', None, ExitStack())"
    with lan.hosts[3].python("-c", check, env=credentials) as program:
        assert program.finish(60) == 1
        assert (
            "is not a node of the Ray cluster at alpha:6379. From outside the cluster, use 'ray://alpha:10001'"
            in program.output
        )


def test_a_gpu_that_torch_lacks_is_named_and_a_killed_driver_leaves_nothing(lan, credentials):
    def fit(**request):
        on_ray(Rig(1, Path.cwd()), RayCluster(**request)).fit(Net(), Rig(1, None).loader(samples(8), 2))

    def job():
        with pytest.raises(RuntimeError, match="needed GPU=2, available GPU=1"):
            fit(workers={"cuda": 2})
        with pytest.raises(RuntimeError, match="Ray counts a GPU on this node, but its torch") as caught:
            fit(workers=1)
        assert "on laptop" in str(caught.value.__cause__)

    def fit_until_killed():
        rig, driver = Rig(2, Path.cwd()), os.getpid()
        faults = Faults(rig.folder, Fault("forward", 1, 3, f"kill -KILL {driver}"))
        trainer = on_ray(rig, RayCluster(workers={"cpu": 2}), callbacks=faults, max_epochs=10**6)
        trainer.fit(Net(), rig.loader(samples(8), 2))

    with ExitStack() as stack:
        stack.enter_context(rays.node(lan.hosts[3], credentials | {"CUDA_VISIBLE_DEVICES": "99"}, "--num-gpus=1"))
        console = Console(stack, lan, lan.hosts[0], credentials)
        console.run(job)
        with pytest.raises(EOFError):
            console.run(fit_until_killed)
        assert (console.folder / "fired-forward-1-3").exists()
        assert_given_back(lan)


NOTEBOOK = """
import json, sys
from jupyter_client.manager import run_kernel

with run_kernel() as kernel:
    for cell in json.loads(sys.argv[1]):
        def show(message):
            content = message["content"]
            print("[cell]", content.get("text") or "\\n".join(content.get("traceback", "")), flush=True)
        if kernel.execute_interactive(cell, timeout=150, output_hook=show)["content"]["status"] != "ok":
            sys.exit(1)
"""

CELLS = [
    """
import lightning as L, torch
from lightning_hetero import HeteroStrategy, RayCluster
from torch.utils.data import DataLoader, TensorDataset

class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def train(batch_size, **options):
    torch.manual_seed(0)
    model, data = Line(), TensorDataset(torch.randn(30, 3), torch.randn(30, 1))
    L.Trainer(max_epochs=2, **options).fit(model, DataLoader(data, batch_size))
    return model.state_dict()

expected = train(8, enable_progress_bar=False)
""",
    "torch.testing.assert_close(train(4, strategy='hetero', accelerator='cpu', devices=2), expected)",
    """
import ray
try:
    train(8, strategy=HeteroStrategy(cluster=RayCluster("auto")))
except ConnectionError as error:
    print(error)
assert not ray.is_initialized()
cluster = RayCluster("local", workers=2, cpus_per_worker=0.5)
torch.testing.assert_close(train(4, strategy=HeteroStrategy(cluster=cluster), accelerator="hetero"), expected)
""",
]


def test_a_notebook_on_one_machine_and_on_a_private_ray():
    need_namespaces()
    with Lan() as lan:
        # Ray finds others by their processes, which namespaces do not hide.
        hidden = ["unshare", "--pid", "--fork", "--mount-proc"]
        with lan.hosts[3].start(*hidden, sys.executable, "-c", NOTEBOOK, json.dumps(CELLS)) as program:
            assert program.finish(250) == 0, program.output
            assert program.output.count("starting with a global batch of 8") == 2
            assert program.output.count("Epoch 1: 100%") >= 2
            assert "found no Ray on this machine" in program.output
        lan.wait_until_quiet()
