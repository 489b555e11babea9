"""One cluster, made by `hetero cluster` and used by the other commands. The tests run in order."""

import json
import os
import re
import shlex
import signal
import sys
import time

import pytest
import torch

from hetero_cli.record import read
from support import nodes, rays
from support.command import HETERO, LEGACY_APP, STOCK_SCRIPT, finished, json_in
from support.home import Home
from support.lan import Lan, need_namespaces
from support.processes import ROOT
from support.records import latest
from support.traffic import Capture

pytestmark = pytest.mark.external

SUPPORT = {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))}


def hetero(host, *arguments, code=0, **options):
    return finished(host.start(HETERO, *arguments, **options), code)


@pytest.fixture(scope="module")
def lan():
    need_namespaces()
    with Lan() as lan:
        alpha, beta, *_ = lan.hosts
        lan.capture = lan.enter_context(Capture(alpha))
        output = hetero(alpha, "cluster", "up", "--cpus", "1")
        token, _, *lan.join = shlex.split(re.search(r"RAY_AUTH_TOKEN=.*", output)[0])
        lan.token = dict([token.split("=")])
        hetero(beta, *lan.join, "--cpus", "1", env=lan.token)
        yield lan


def test_status_lists_the_nodes_and_the_token_is_private(lan):
    status = json_in(hetero(lan.hosts[1], "cluster", "status", "--json"))
    assert status["nodes"] == [
        {"host": each.name, "address": each.address, "cpus": 1, "gpus": 0} for each in lan.hosts[:2]
    ]
    assert "has started no node" in hetero(lan.hosts[2], "cluster", "status", code=1)
    for host in lan.hosts[:2]:
        for file in (".ray/auth_token", f".hetero/{host.name}/token", f".hetero/{host.name}/key.pem"):
            assert (host.files / file).stat().st_mode & 0o777 == 0o600
        assert not any(lan.token["RAY_AUTH_TOKEN"] in line for line in host.processes().values())


FIT = """
import os, sys, lightning as L, ray, torch
from lightning_hetero import HeteroStrategy, RayCluster
from support.models import Net, samples

class Marked(Net):
    def on_train_start(self):
        print(f"rank {self.global_rank} read {self.trainer.train_dataloader.dataset.marker[:12]}")

data = samples(8)
data.marker = "confidential" * 100_000
cluster = RayCluster(sys.argv[1])
trainer = L.Trainer(strategy=HeteroStrategy(cluster=cluster), max_steps=2, logger=False, enable_checkpointing=False)
trainer.fit(Marked(), torch.utils.data.DataLoader(data, 2))
cluster.close()
"""


def test_the_token_and_the_data_are_encrypted_in_a_join_and_a_fit_from_outside(lan):
    laptop = lan.hosts[3]
    laptop.sh("echo 10.9.0.1 unknown-to-the-head >> /etc/hosts")
    output = finished(laptop.python("-c", FIT, "ray://unknown-to-the-head:10001", env=lan.token | SUPPORT))
    assert "rank 1 read confidential" in output
    streams = lan.capture.finish()
    for route in (("10.9.0.4", "10.9.0.1"), ("10.9.0.1", "10.9.0.2")):
        assert len(streams[route]) > len("confidential") * 100_000
    secrets = (lan.token["RAY_AUTH_TOKEN"], "confidential")
    assert [(route, each) for route, sent in streams.items() for each in secrets if each.encode() in sent] == []
    assert not list(laptop.files.rglob("*.pem"))


def test_a_machine_joins_only_with_the_token_and_only_once(lan):
    _, beta, gamma, _ = lan.hosts
    assert "Paste the whole line" in hetero(gamma, *lan.join, code=2)
    assert "has another token" in hetero(gamma, *lan.join, env={"RAY_AUTH_TOKEN": "0" * 64}, code=1)
    assert "No Ray head answers" in hetero(gamma, "cluster", "join", "beta:6379", env=lan.token, code=1)
    assert "Run `hetero cluster down` first" in hetero(beta, *lan.join, env=lan.token, code=1)
    assert not gamma.processes()
    assert f"{lan.token['RAY_AUTH_TOKEN']} hetero {' '.join(lan.join)}" in hetero(lan.hosts[0], "cluster", "up")


CONNECT = """
import os, sys, ray
from contextlib import ExitStack
from lightning_hetero.launchers.ray.connection import connect

for step in sys.argv[1:]:
    address, _, variable = step.partition(" ")
    os.environ.update([variable.split("=")] if variable else [])
    try:
        connect(address, None, ExitStack())
        ask = ray.remote(num_cpus=0)(lambda: f"TLS={os.getenv('RAY_USE_TLS')}")
        print("result:", ray.get(ask.remote(), timeout=120))
    except ConnectionError as error:
        print("result:", error)
    ray.shutdown()
"""


def connect(host, *steps):
    """Connect one process to each address in turn, after setting the variable that follows it."""
    output = finished(host.python("-c", CONNECT, *steps))
    return re.findall(r"^result: (.*)", output, re.MULTILINE), output


def test_a_ray_without_tls_keeps_its_settings_and_is_not_sent_the_token(lan):
    _, beta, gamma, _ = lan.hosts
    token = f"RAY_AUTH_TOKEN={lan.token['RAY_AUTH_TOKEN']}"
    options = ["--head", "--port=7000", "--include-dashboard=false", "--disable-usage-stats", "--num-cpus=0"]
    options += [f"--node-ip-address={beta.address}", "--dashboard-agent-listen-port=0"]
    env = {"RAY_TMPDIR": str(lan.disk / "own"), "GRPC_ENABLE_FORK_SUPPORT": "0"}
    with beta.start(rays.RAY, "start", "--block", *options, env=env) as theirs:
        theirs.wait_for("--block")
        found, output = connect(beta, "alpha:6379", "beta:7000", "alpha:6379 RAY_AUTH_TOKEN=other")
        assert found == ["TLS=1", "TLS=None", "TLS=1"]
        assert output.count("would get that cluster's token unencrypted") == 1
        with Capture(gamma) as capture:
            assert "If an older release started it" in hetero(
                gamma, "cluster", "join", "beta:7000", env=lan.token, code=1
            )
            steps = ["ray://alpha:10001", "ray://alpha:10001 RAY_AUTH_TOKEN=other", f"alpha:6379 {token}"]
            (none, wrong, launch_env, *plain), _ = connect(gamma, *steps, "ray://beta:10001", "beta:7000")
            assert lan.token["RAY_AUTH_TOKEN"].encode() not in capture.finish()[gamma.address, beta.address]
        theirs.process.terminate()
        theirs.finish(60)
    assert all("has another token" in each for each in (none, wrong))
    assert "is not a node of the Ray cluster at alpha:6379" in launch_env
    assert ["accept this with RAY_USE_TLS=0" in each for each in plain] == [True, True]
    assert not list(gamma.files.rglob("*.pem"))


def test_a_node_without_tls_is_told_to_upgrade(lan):
    key = lan.hosts[0].files / ".hetero/alpha/key.pem"
    aside = key.rename(key.with_suffix(".aside"))
    try:
        for command in ("up", "status"):
            assert "node runs without TLS. If an older release" in hetero(lan.hosts[0], "cluster", command, code=1)
    finally:
        aside.rename(key)


def test_the_doctor_measures_each_way_of_a_link(lan):
    beta = lan.hosts[1]
    beta.sh("tc qdisc add dev eth0 root tbf rate 20mbit burst 32kbit latency 100ms")
    try:
        report = json_in(hetero(lan.hosts[0], "doctor", "--address", "auto", "--json"))
    finally:
        beta.sh("tc qdisc del dev eth0 root")
    assert report["ok"]
    assert [each["versions"]["torch"] for each in report["nodes"]] == [torch.__version__.partition("+")[0]] * 2
    speeds = {each["from"]: each["mbit_per_second"] for each in report["links"]}
    assert speeds["beta"] < 21 < speeds["alpha"]
    assert all(each["latency_ms"] > 0 for each in report["links"])


def test_launch_runs_a_stock_script_from_a_node_that_is_not_the_head(lan):
    (folder := lan.hosts[1].files / "work").mkdir()
    (folder / "train.py").write_text(STOCK_SCRIPT)
    output = hetero(lan.hosts[1], "launch", "--address", "auto", "train.py", "--fail", "a b", cwd="work", code=7)
    assert "accelerator='hetero', devices='auto', strategy='hetero', on the Ray cluster 'auto'" in output
    assert "unless you pass --global-batch-size" in output
    result = torch.load(folder / "result.pt")
    assert (result["ranks"], result["arguments"]) == (2, ["--fail", "a b"])
    torch.testing.assert_close(result["weights"], nodes.reference(lan.folder, 2))
    assert read(latest(folder)).names == ["1 beta cpu", "0 alpha cpu"]
    assert re.search(r"\n +0 +beta", output), "rank 0 is on the driver's node"


def test_the_benchmark_times_each_node_alone(lan):
    (lan.hosts[0].files / "app.py").write_text(LEGACY_APP)
    own = {"class_path": "lightning_hetero.RayCluster", "init_args": {"address": "gone:1", "min_workers": 2}}
    strategy = {"class_path": "lightning_hetero.pytorch_lightning.HeteroStrategy", "init_args": {"cluster": own}}
    app = ["app.py", "fit", f"--trainer.strategy={json.dumps(strategy)}"]
    report = json_in(hetero(lan.hosts[0], "benchmark", "--address", "auto", "--seconds", "0", "--json", *app))
    hosts = [(case["name"], [rank["host"] for rank in case["ranks"]]) for case in report["cases"]]
    both = ["alpha", "beta"]
    assert hosts == [("alone", ["alpha"]), ("alone", ["beta"]), ("equal split", both), ("balanced", both)]
    best = ",".join(rank["host"] for rank in report["best"]["ranks"])
    assert f"(--address auto --hosts {best} --devices cpu" in report["advice"]
    output = hetero(lan.hosts[0], "launch", "--address", "auto", "--hosts", "alpha, betta", *app, code=1)
    assert "has no node 'betta'. In --hosts, name some of alpha, beta." in output


def test_the_self_test_passes_across_the_nodes(lan):
    output = hetero(lan.hosts[0], "test", "--address", "auto")
    assert re.search(r"rank 1 +cpu on beta: .* over bridge", output)
    assert re.search(r"ok +resuming inside an epoch", output)


def test_a_script_is_checked_across_the_nodes(lan):
    (lan.hosts[0].files / "stock.py").write_text(STOCK_SCRIPT)
    output = hetero(lan.hosts[0], "test", "--address", "auto", "stock.py")
    assert re.search(r"rank 1 +cpu on beta", output)
    assert "the first 5 match those of one process" in output
    assert "split its samples as [9, 3]" in output


# The kernel may send one printed line as several outputs.
RUN_NOTEBOOK = """
import sys, nbclient, nbformat
cells = nbclient.execute(nbformat.read(sys.argv[1], 4), timeout=300).cells
print("".join(each.text for cell in cells for each in cell.get("outputs", ()) if each.get("name") == "stdout"))
"""


def test_the_notebook(lan):
    output = finished(lan.hosts[0].python("-c", RUN_NOTEBOOK, ROOT / "examples/cluster.ipynb", cwd="notebook"))
    # One rank may sit out.
    assert re.search(r"The last split: \(\d+,( \d+)?\)", output), output
    assert float(re.search(r"Accuracy: ([\d.]+)%", output)[1]) > 90


PLAIN = """
import torch
from lightning_hetero.plain import DistributedTrainer, TrainingConfig
from support.plain import Factory, Noise

with DistributedTrainer(Factory(), Noise(), TrainingConfig(num_cpu_workers=2), cluster_address="auto") as trainer:
    print(trainer.train(2)[-1]["hostnames_used"])
"""


def test_plain_pytorch_on_a_cluster_without_gpus(lan):
    output = finished(lan.hosts[0].python("-c", PLAIN, env=SUPPORT))
    assert "num_gpu_workers is 2, but there are GPUs for 0" in output
    assert "['alpha', 'beta']" in output


def test_launch_sends_plain_pytorch_to_the_cluster(lan):
    (lan.hosts[0].files / "plain.py").write_text(PLAIN.replace(', cluster_address="auto"', ""))
    output = hetero(lan.hosts[0], "launch", "--address", "auto", "--global-batch-size", "40", "plain.py", env=SUPPORT)
    assert "starting with a global batch of 40" in output
    assert "['alpha', 'beta']" in output
    assert "does not support a DistributedTrainer" in hetero(lan.hosts[0], "test", "plain.py", env=SUPPORT, code=1)


def test_down_clears_up_after_a_node_that_was_killed(lan):
    gamma = lan.hosts[2]
    hetero(gamma, "cluster", "join", "alpha:6379", "--cpus", "0", env=lan.token)
    (leader,) = [pid for pid, line in gamma.processes().items() if "supervisor.py" in line]
    os.kill(leader, signal.SIGKILL)
    assert "has stopped" in hetero(gamma, "cluster", "status", code=1)
    assert "had already stopped" in hetero(gamma, "cluster", "down")
    assert not gamma.processes()


def test_down_stops_only_what_was_started(lan):
    alpha, beta, *_ = lan.hosts
    other = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--address=10.9.0.1:6379", "--num-cpus=0"]
    other = ["sh", "-c", '. ~/.hetero/beta/env.sh && exec "$@"', "sh", *other]
    with beta.start(*other, "--node-ip-address=10.9.0.2", "--dashboard-agent-listen-port=0") as theirs:
        theirs.wait_for("--block")
        hetero(beta, "cluster", "down")
        assert sum("raylet/raylet" in line for line in beta.processes().values()) == 1
        assert theirs.process.poll() is None
    hetero(alpha, "cluster", "down")
    lan.wait_until_quiet("ray")
    assert "has started no node" in hetero(alpha, "cluster", "down")
    assert not list(alpha.files.rglob("ray_current_cluster"))
    assert [each.name for host in (alpha, beta) for each in host.files.glob(".hetero/*/*")] == ["ray.log"] * 2


def test_a_node_that_the_head_has_dropped_comes_back_to_the_fit_and_rank_zero_is_with_the_driver():
    # Ray would take a minute to drop the node.
    quick = {"RAY_health_check_period_ms": "500", "RAY_health_check_timeout_ms": "1500"}
    with Lan() as lan, Home(lan) as home:
        alpha, _, _, laptop = lan.hosts
        token, _, *join = shlex.split(
            re.search(r"RAY_AUTH_TOKEN=.*", hetero(laptop, "cluster", "up", "--cpus", "1", env=quick))[0]
        )
        token = dict([token.split("=")])
        for host in lan.hosts[:2]:
            hetero(host, *join, "--cpus", "1", env=token)
        run = home.launch(lan.hosts[1], "--address", "auto", "--global-batch-size", "12", batch_size=12)
        home.wait_for_ranks(3, laptop)
        alpha.sh("ip link set eth0 down")
        home.wait_for_ranks(2, laptop)
        while "alpha" in hetero(laptop, "cluster", "status"):
            time.sleep(0.5)
        alpha.sh("ip link set eth0 up")
        home.wait_for_ranks(3, laptop, timeout=180)
        home.stop()
        home.finish(run)
        home.assert_same_as_one_process(lan.hosts[1])
        assert {rank for _, _, rank, _ in home.steps(lan.hosts[1])} == {0}, "rank 0 is on the driver's machine"
        assert "raylet" not in run.output
        for host in (*lan.hosts[:2], laptop):
            hetero(host, "cluster", "down")
        lan.wait_until_quiet("ray")
