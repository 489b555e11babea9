"""Unequal nodes with no shared disk, under each real launcher."""

import json
import re
import shlex
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from support import nccl, nodes, slurm
from support.lan import Lan, need_namespaces
from support.models import Counting, Net, fitted, samples
from support.processes import ROOT
from support.releases import since
from support.requirements import need_program
from support.rig import Rig

pytestmark = pytest.mark.external

SCRIPT = nodes.__file__
HETERO = Path(sys.executable).with_name("hetero")
TOKEN = {"HETERO_TOKEN": "a secret"}


@pytest.fixture
def lan():
    need_namespaces()
    with Lan() as lan:
        yield lan


def finish(*programs):
    with ExitStack() as stack:
        for program in programs:
            stack.enter_context(program)
        codes = [program.finish(120) for program in programs]
        assert not any(codes), "\n".join(program.output for program in programs)
        return [program.output for program in programs]


def assert_trained(lan, counts, folder=".", interfaces=("eth0",) * 3):
    expected, rank = [nodes.reference(lan.folder, epochs) for epochs in (1, 2)], 0
    for node, (host, count) in enumerate(zip(lan.hosts, counts, strict=False)):
        assert len(list((host.files / folder).glob("rank*.pt"))) == count
        assert (host.files / folder / "prepared").read_text() == "xx"
        assert (host.files / folder / "saved").exists() == (node == 0)
        for local_rank in range(count):
            found = torch.load(host.files / folder / f"rank{rank}.pt")
            assert found["numbers"] == [host.name, node, local_rank, count, len(counts)]
            assert found["interface"] == interfaces[node]
            assert [run["backend"] for run in found["runs"]] == ["bridge", "gloo"]
            torch.testing.assert_close([run["weights"] for run in found["runs"]], expected)
            rank += 1
    lan.wait_until_quiet("python")


def test_torchrun_with_another_count_on_each_node(lan):
    def torchrun(node, count):
        options = f"--nnodes 3 --node-rank {node} --nproc-per-node {count} --master-addr alpha".split()
        return lan.hosts[node].python("-m", "torch.distributed.run", *options, SCRIPT, env=TOKEN)

    finish(*(torchrun(node, count) for node, count in enumerate([2, 1, 1])))
    assert_trained(lan, [2, 1, 1])


def test_rank_zero_sits_out_under_torchrun_and_its_machine_still_gets_the_files(lan):
    def torchrun(node, count):
        options = f"--nnodes 2 --node-rank {node} --nproc-per-node {count} --master-addr alpha".split()
        script = [ROOT / "tests/support/idling.py", "none", "0", "none"]
        return lan.hosts[node].python("-m", "torch.distributed.run", *options, *script, env=TOKEN)

    first, _ = finish(torchrun(0, 1), torchrun(1, 2))
    assert re.search(r"of 12, over bridge\n.*\n +1 +beta.*\n +2 +beta.*\n +0 +alpha.* sits out", first), first
    expected = Rig(1, lan.folder, reference=True).play(
        lambda rig: fitted(rig.trainer(), Counting(), rig.loader(samples(96), 12))
    )
    alpha, beta = (host.files for host in lan.hosts[:2])
    found = [torch.load(each) for each in (alpha / "rank0.pt", beta / "rank1.pt", beta / "rank2.pt")]
    found.append(torch.load(alpha / "saved/last.ckpt", weights_only=False)["state_dict"])
    torch.testing.assert_close(found, [expected] * 4)
    assert not (beta / "saved").exists()


def test_hetero_launch_in_any_order_by_the_line_that_the_first_prints(lan):
    alpha, beta, gamma, laptop = lan.hosts
    # Its route to the coordinator leaves by an address that the third machine cannot reach.
    beta.sh("ip addr add 10.8.0.2/24 dev container; ip route add 10.9.0.1 dev eth0 src 10.8.0.2")
    alpha.sh("ip route add 10.8.0.0/24 dev eth0")
    first = gamma.start(HETERO, "launch", "--coordinator", "alpha:29400", "--nodes", "3", SCRIPT)
    first.wait_for("nodes.py")
    token, _, *line = shlex.split(re.search(r"HETERO_TOKEN=.*", first.output)[0])
    environment = dict([token.split("=")])
    coordinator = alpha.start(HETERO, "launch", "--devices", "cpu,cpu", *line[1:], env=environment)
    with laptop.start(HETERO, *line) as stranger:
        assert stranger.finish(120) == 1
        assert "paste the line that the first machine printed" in stranger.output
    outputs = finish(first, coordinator, beta.start(HETERO, *line, env=environment))
    assert "HETERO_TOKEN=" not in outputs[1]
    assert "from 10.9.0.4. If that machine is yours, paste the line" in outputs[1]
    assert "with accelerator='hetero', devices='cpu,cpu'" in outputs[1]
    assert_trained(lan, [2, 1, 1])


@pytest.fixture
def ssh(lan):
    """In place of ssh, which would not pass the environment on either."""
    cases = "".join(f"{host.name}) enter={shlex.quote(shlex.join(host.enter))};;" for host in lan.hosts)
    (path := lan.folder / "enter").write_text(
        f'#!/bin/sh\nwhile [ "${{1#-}}" != "$1" ]; do shift; done\ncase $1 in {cases} esac\nshift\n'
        f'exec $enter env -i PATH="$PATH" PYTHONPATH="$PYTHONPATH" HOME={lan.disk} '
        f'TMPDIR={lan.disk}/tmp OMP_NUM_THREADS=1 sh -c "$*"\n'
    )
    path.chmod(0o755)
    return path


def test_open_mpi(lan, ssh):
    options = ["--allow-run-as-root", "--mca", "plm_rsh_agent", ssh, "--mca", "oob_tcp_if_include", "eth0"]
    options += ["--bind-to", "none", "--host", "alpha:2,beta:1", "-np", "3", "-x", "HETERO_TOKEN"]
    finish(lan.hosts[0].start(need_program("mpirun.openmpi"), *options, sys.executable, SCRIPT, env=TOKEN))
    assert_trained(lan, [2, 1])


def test_mpich_under_pbs(lan, ssh):
    (listing := lan.folder / "nodefile").write_text("alpha\nalpha\nbeta\n")
    options = ["-launcher", "ssh", "-launcher-exec", ssh, "-iface", "eth0", "-np", "3"]
    environment = TOKEN | {"PBS_NODEFILE": str(listing), "PBS_JOBID": "17.server"}
    finish(lan.hosts[0].start(need_program("mpiexec.hydra"), *options, sys.executable, SCRIPT, env=environment))
    assert_trained(lan, [2, 1])


def test_pals_from_its_variables_which_lack_the_size(lan):
    (listing := lan.folder / "nodefile").write_text("alpha\nbeta\n")
    lan.hosts[1].sh("ip addr add 10.9.0.22/24 dev container")

    def task(rank, node, local_rank, count):
        numbers = {"RANKID": rank, "NODEID": node, "LOCAL_RANKID": local_rank, "LOCAL_SIZE": count, "APID": "a-1"}
        environment = TOKEN | {"PBS_NODEFILE": str(listing)} | {f"PALS_{k}": str(v) for k, v in numbers.items()}
        return lan.hosts[node].python(SCRIPT, env=environment | ({"GLOO_SOCKET_IFNAME": "container"} if node else {}))

    finish(task(0, 0, 0, 2), task(1, 0, 1, 2), task(2, 1, 0, 1))
    assert_trained(lan, [2, 1], interfaces=["eth0", "container"])


def test_a_heterogeneous_slurm_job(lan):
    with slurm.running(lan) as environment:
        command = ["-w", "alpha", "-n", "2", sys.executable, SCRIPT, ":", "-w", "beta,gamma", "-n", "2"]
        finish(lan.hosts[0].start("srun", *command, sys.executable, SCRIPT, env=environment | TOKEN))
    assert_trained(lan, [2, 1, 1])


REQUEUED = f"""
import os, signal, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
import lightning as L, lightning_hetero, torch
from support.models import Net, fitted, samples

class Warned(Net):
    def on_train_batch_start(self, *_):
        if self.global_step == 2 and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    def on_train_start(self):
        print("rank %d starts at step %d" % (self.global_rank, self.global_step))

for attempt in range(2):
    torch.manual_seed(0)
    trainer = L.Trainer(strategy="hetero", accelerator="cpu", max_epochs=1, barebones=True)
    weights = fitted(trainer, Warned(), torch.utils.data.DataLoader(samples(53), 4, shuffle=True))
torch.save(weights, "weights.pt")
"""


def test_a_slurm_batch_job_on_unequal_nodes_saves_at_a_steps_end_when_warned(lan):
    (script := lan.folder / "train.py").write_text(REQUEUED)
    # In place of the real one, which would kill the job and start it minutes later.
    (scontrol := lan.folder / "scontrol").write_text('#!/bin/sh\necho "scontrol $*"\n')
    scontrol.chmod(0o755)
    job = f"PATH={lan.folder}:$PATH srun {sys.executable} {script}"
    with slurm.running(lan) as environment:
        command = ["sbatch", "--wait", "-w", "alpha,beta", "--ntasks", "3", "--output", "log", "--wrap", job]
        with lan.hosts[0].start(*command, env=environment | TOKEN) as program:
            code, log = program.finish(120), (lan.hosts[0].files / "log").read_text()
    assert code == 0, log
    assert (log.count("scontrol requeue"), log.count("starts at step 3")) == (1, 3), log
    torch.testing.assert_close(torch.load(lan.hosts[1].files / "weights.pt"), nodes.reference(lan.folder, 1))


PLAIN = f"""
import os, sys, time
sys.path.insert(0, {str(ROOT / "tests")!r})
import lightning as L, torch
from support.models import Net, samples

class Doomed(Net):
    def on_train_batch_start(self, *_):
        if self.global_step == 3 and self.global_rank == 2:
            raise KeyError(sys.argv[1])

L.Trainer(strategy="ddp", accelerator="cpu", barebones=True).fit(Doomed(), torch.utils.data.DataLoader(samples(53), 2))
"""


def test_a_failure_on_one_machine_stops_a_script_that_never_imports_this_package(lan):
    (script := lan.folder / "plain.py").write_text(PLAIN)
    line = [HETERO, "launch", "--coordinator", "10.9.0.1:29400", "--nodes", "2", "--devices"]
    with (
        lan.hosts[0].start(*line, "1", script, "--the cause", env=TOKEN) as first,
        lan.hosts[1].start(*line, "2", script, "--the cause", env=TOKEN) as second,
    ):
        assert (first.finish(120), second.finish(30)) == (1, 1)
        assert "running the script's Trainer with accelerator='hetero', devices='1', strategy='hetero'" in first.output
        assert "rank 2 failed" in first.output
        assert "KeyError: '--the cause'" in first.output
    lan.wait_until_quiet()


TWO_FITS = f"""
import os, signal, sys, time
sys.path.insert(0, {str(ROOT / "tests")!r})
import lightning as L, lightning_hetero, torch
from support.models import Net, samples

def fit(steps):
    trainer = L.Trainer(strategy="hetero", accelerator="cpu", max_steps=steps, barebones=True)
    trainer.fit(Net(), torch.utils.data.DataLoader(samples(53), 2))
    print("fit on %d ranks" % trainer.world_size)
    return trainer.global_rank

def once(name):
    return not os.path.exists(name) and not open(name, "w").close()
"""


SHORT_WAITS = {"HETERO_TIMEOUTS": json.dumps({"silence": 2, "exception_hooks": 2})}


def by_hand(host, rank, script, first="alpha"):
    """With torch's own variables alone, and so with no launcher to clean up."""
    environment = TOKEN | SHORT_WAITS | {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": first}
    return host.python("-c", TWO_FITS + script, env=environment)


def test_a_node_that_is_killed_between_two_trainers_is_named(lan):
    script = "fit(1) and os.kill(os.getpid(), signal.SIGKILL); fit(1)"
    with by_hand(lan.hosts[0], 0, script) as first, by_hand(lan.hosts[1], 1, script) as second:
        assert second.finish(120) == -9
        assert first.finish(30) == 1
        assert "rank 1 stopped responding: it was frozen or killed" in first.output


def test_all_stop_when_the_first_machine_leaves_the_network(lan):
    script = "fit(1); fit(10**9)"
    # A rank that reaches the coordinator by loopback must still answer the other machine.
    with by_hand(lan.hosts[0], 0, script, "127.0.1.1") as first, by_hand(lan.hosts[1], 1, script) as second:
        second.wait_for("fit on 2 ranks")
        time.sleep(3)
        assert "stopped responding" not in first.output + second.output
        assert (first.process.poll(), second.process.poll()) == (None, None)
        lan.hosts[0].sh("ip link set eth0 down")
        assert (second.finish(30), first.finish(30)) == (1, 1)
        assert "rank 0 stopped responding" in second.output
        assert "rank 1 stopped responding" in first.output
        assert "has saved a checkpoint. To resume" in first.output + second.output


def test_a_stranger_can_neither_reach_the_coordinator_nor_read_from_it(lan):
    stranger = """
import json, socket, ssl, struct
headers = [["hello", {"agent": 7, "protocol": 1}, -1, []], ["attach", {}, 7, []]]
headers += [["fail", {"cause": "", "id": 0}, 7, []]]
plain = socket.create_connection(("alpha", 29500), 10)
plain.sendall(b"".join(struct.pack("<IQ", len(text), 0) + text.encode() for text in map(json.dumps, headers)))
try:
    b"reply" in plain.recv(1000) or print("no plain store")
except ConnectionError:
    print("no plain store")
tls = ssl.create_default_context()
tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
try:
    tls.wrap_socket(socket.create_connection(("alpha", 29500), 10)).recv(1) or print("no entry")
except (ssl.SSLError, ConnectionError):
    print("no entry")
"""
    script = "fit(1)\nwhile not os.path.exists('go on'): time.sleep(0.05)\nfit(1)"
    with by_hand(lan.hosts[0], 0, script) as first, by_hand(lan.hosts[1], 1, script) as second:
        first.wait_for("fit on 2 ranks")
        with lan.hosts[3].python("-c", stranger) as intruder:
            assert intruder.finish(60) == 0
            assert ("no plain store" in intruder.output, "no entry" in intruder.output) == (True, True), intruder.output
        for host in lan.hosts[:2]:
            (host.files / "go on").touch()
        assert (first.finish(60), second.finish(60)) == (0, 0), first.output + second.output
        assert first.output.count("fit on 2 ranks") == 2
    lan.wait_until_quiet("control.server")


GPUS = """
import socket, torch.distributed as dist
from lightning_hetero import HeteroStrategy
from support import nccl

torch.manual_seed(0)
(strategy := HeteroStrategy()).parallel_devices = nccl.gpus(2)
trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_steps=3, barebones=True)
trainer.fit(model := Net(), torch.utils.data.DataLoader(samples(53), 3))
torch.save(model.state_dict(), "weights.pt")
assert strategy.broadcast(socket.gethostname()) == "alpha"
print(f"over {dist.get_backend()} with NCCL on {nccl.process.interface}")
"""


@pytest.mark.parametrize(
    ("variables", "said"),
    [({}, "over bridge with NCCL on =lo"), ({"HETERO_ENCRYPT": "0"}, "over nccl with NCCL on =eth0")],
    ids=["by default", "trusted"],
)
def test_nccl_stays_inside_each_machine_unless_the_network_is_trusted(lan, variables, said):
    (script := lan.folder / "train.py").write_text(TWO_FITS + GPUS)
    line = [HETERO, "launch", "--coordinator", "alpha:29400", "--nodes", "2", script]
    environment = TOKEN | variables | {"STANDIN_NCCL": str(log := lan.folder / "breaches")}
    outputs = finish(*(host.start(*line, env=environment) for host in lan.hosts[:2]))
    assert [output.count(said) for output in outputs] == [2, 2], outputs
    assert nccl.breaches(log) == set()
    reference = Rig(4, lan.folder, reference=True)
    expected = reference.play(lambda rig: fitted(rig.trainer(max_steps=3), Net(), rig.loader(samples(53), 3)))
    torch.testing.assert_close(dict(torch.load(lan.hosts[1].files / "weights.pt")), dict(expected))


RESTARTED = """
if fit(1) and once("failed"):
    os._exit(1)
time.sleep(2 * fit(1))
"""


def test_torchrun_restarts_the_ranks_of_both_nodes(lan):
    (script := lan.folder / "train.py").write_text(TWO_FITS + RESTARTED)
    options = ["--nnodes", "2", "--max-restarts", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "10.9.0.1:29400"]

    def torchrun(host):
        own = ["--local-addr", host.address, "--rdzv-conf", f"is_host={int(host.name == 'alpha')}"]
        return host.python("-m", "torch.distributed.run", *options, *own, script, env=TOKEN)

    for output in finish(*map(torchrun, lan.hosts[:2])):
        assert output.count("fit on 2 ranks") == 3
        assert "TCPStore::check" not in output.rpartition("fit on 2 ranks")[2], "rank 1 outlived the store noisily"


SWEEP = """
import hydra
from lightning.pytorch.cli import LightningCLI

class Scaled(Net):
    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(samples(8), 2)

@hydra.main(version_base=None)
def main(config):
    given = ["--model.scale=0.1"] if config.job == 1 else ["--ckpt_path=first.ckpt"]
    options = {"accelerator": "cpu", "max_epochs": config.job, "barebones": True}
    cli = LightningCLI(Scaled, args=["fit", *given], trainer_defaults=options, save_config_callback=None)
    cli.trainer.save_checkpoint("first.ckpt")

main()
"""


@since("lightning", "2.6")
def test_a_sweep_whose_second_job_would_build_another_model_where_the_checkpoint_is_not(lan):
    (script := lan.folder / "sweep.py").write_text(TWO_FITS + SWEEP)
    line = [HETERO, "launch", "--coordinator", "alpha:29400", "--nodes", "2", "--wait", "40", script, "-m", "+job=1,2"]
    with lan.hosts[0].start(*line, env=TOKEN) as first, lan.hosts[1].start(*line, env=TOKEN) as second:
        for program in (first, second):
            assert program.finish(120) == 1, program.output
            assert "scale is 0.1 on rank 0 but 1.0 on rank 1. Rank 0 has the checkpoint" in program.output
