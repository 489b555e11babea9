"""One cluster, made by `hetero cluster` and used by the other commands. The tests run in order."""

import json
import os
import re
import shlex
import signal
import sys

import pytest
import torch

from hetero_cli.record import latest, read
from support import nodes
from support.command import HETERO, LEGACY_APP, STOCK_SCRIPT, finished, json_in
from support.lan import Lan, need_namespaces
from support.processes import ROOT


def hetero(host, *arguments, code=0, **options):
    return finished(host.start(HETERO, *arguments, **options), code)


@pytest.fixture(scope="module")
def lan():
    need_namespaces()
    with Lan() as lan:
        alpha, beta, *_ = lan.hosts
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
        assert (host.files / ".ray/auth_token").stat().st_mode & 0o777 == 0o600
        assert not any(lan.token["RAY_AUTH_TOKEN"] in line for line in host.processes().values())


def test_a_machine_joins_only_with_the_token_and_only_once(lan):
    _, beta, gamma, _ = lan.hosts
    assert "Paste the whole line" in hetero(gamma, *lan.join, code=2)
    assert "has another token" in hetero(gamma, *lan.join, env={"RAY_AUTH_TOKEN": "0" * 64}, code=1)
    assert "No Ray head answers" in hetero(gamma, "cluster", "join", "beta:6379", env=lan.token, code=1)
    assert "Run `hetero cluster down` first" in hetero(beta, *lan.join, env=lan.token, code=1)
    assert not gamma.processes()
    assert f"{lan.token['RAY_AUTH_TOKEN']} hetero {' '.join(lan.join)}" in hetero(lan.hosts[0], "cluster", "up")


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
    assert read(latest(folder)).names == ["0 alpha cpu", "1 beta cpu"]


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


def test_the_notebook(lan):
    code = "import sys, nbclient, nbformat; print(nbclient.execute(nbformat.read(sys.argv[1], 4), timeout=300))"
    output = finished(lan.hosts[0].python("-c", code, ROOT / "examples/cluster.ipynb", cwd="notebook"))
    assert re.search(r"The last split: \(\d+, \d+\)", output)
    assert float(re.search(r"Accuracy: ([\d.]+)%", output)[1]) > 90


PLAIN = """
import torch
from lightning_hetero.plain import DistributedTrainer, TrainingConfig
from support.plain import Factory, Noise

with DistributedTrainer(Factory(), Noise(), TrainingConfig(num_cpu_workers=2), cluster_address="auto") as trainer:
    print(trainer.train(2)[-1]["hostnames_used"])
"""


def test_plain_pytorch_on_a_cluster_without_gpus(lan):
    output = finished(lan.hosts[0].python("-c", PLAIN, env={"PYTHONPATH": str(ROOT / "tests")}))
    assert "num_gpu_workers is 2, but there are GPUs for 0" in output
    assert "['alpha', 'beta']" in output


def test_down_clears_up_after_a_node_that_was_killed(lan):
    gamma = lan.hosts[2]
    hetero(gamma, *lan.join, "--cpus", "0", env=lan.token)
    (leader,) = [pid for pid, line in gamma.processes().items() if "ray.scripts.scripts" in line]
    os.kill(leader, signal.SIGKILL)
    assert "has stopped" in hetero(gamma, "cluster", "status", code=1)
    assert "had already stopped" in hetero(gamma, "cluster", "down")
    assert not gamma.processes()


def test_down_stops_only_what_was_started(lan):
    alpha, beta, *_ = lan.hosts
    other = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--address=10.9.0.1:6379", "--num-cpus=0"]
    with beta.start(*other, "--node-ip-address=10.9.0.2", "--dashboard-agent-listen-port=0") as theirs:
        theirs.wait_for("--block")
        hetero(beta, "cluster", "down")
        assert sum("raylet/raylet" in line for line in beta.processes().values()) == 1
        assert theirs.process.poll() is None
    hetero(alpha, "cluster", "down")
    lan.wait_until_quiet("ray")
    assert "has started no node" in hetero(alpha, "cluster", "down")
    assert not list(alpha.files.rglob("ray_current_cluster"))
