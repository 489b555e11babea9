"""`hetero launch --share` and `hetero join`, on machines with real firewalls."""

import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from lightning_hetero.control.join_code import JoinCode
from support.command import HETERO
from support.home import signal_all
from support.processes import ROOT, Program
from support.requirements import need, need_program

pytestmark = pytest.mark.external


def test_a_machine_joins_with_one_line_leaves_politely_and_stays_for_later_fits(home):
    alpha, beta, gamma, _ = home.lan.hosts
    run = home.share(fits=2, validates=True)
    home.wait_for_ranks(1)
    first, second = home.join(beta), home.join(gamma, "--devices", "cpu", "hetero", "join")
    home.wait_for_ranks(3)
    assert not any(home.code in line for line in beta.processes().values())
    second.process.send_signal(signal.SIGINT)
    home.finish(second)
    home.wait_for_ranks(2)
    home.stop(0)
    run.wait_for("fit 0 has ended")
    home.wait_for_ranks(2)
    home.stop(1)
    home.finish(run, first)
    assert "will run code that the other machine sends" in first.output.splitlines()[0]
    assert "global batch of 12" in run.output
    for number in range(2):
        begun = [step for fit, step, *_ in home.steps(alpha) if fit == number]
        assert begun == list(range(len(begun))), "a step was run again"
        home.assert_same_as_one_process(number=number)
    assert {rank for _, _, rank, _ in home.steps(alpha)} == {0}
    assert {"written by rank 0", "validated by rank 0", "lightning_logs"} <= set(os.listdir(alpha.files / "project"))
    assert os.listdir(beta.files / "lent") == []
    home.lan.wait_until_quiet()


PLAIN = """
import os, time
from functools import partial
import torch.distributed as dist
from support.plain import InTurn, Net, Parts, config, match_one_process, rank

def before(_, inputs):
    time.sleep(0 if rank() is None else 0.2 if dist.get_world_size() == 1 else 0.002 * len(inputs))

factory = Parts(partial(Net, before=before))
_, results = match_one_process(factory, InTurn, config(1, learning_rate=0.01), [150], tolerance=1e-4)
print("hosts:", results[-1]["hostnames_used"])
"""


@pytest.mark.parametrize("launcher_dies", [False, True])
def test_a_machine_joins_a_distributed_trainer(home, launcher_dies):
    alpha, beta, *_ = home.lan.hosts
    (alpha.files / "train.py").write_text(PLAIN)
    run = home.start(alpha, HETERO, "launch", "--share", "train.py", env={"PYTHONPATH": str(ROOT / "tests")})
    run.wait_for("hetero join ")
    home.code = re.search(r"hetero join (\w+)\n", run.output)[1]
    joiner = home.join(beta)
    if launcher_dies:
        run.wait_for("  1  beta")
        signal_all(alpha, signal.SIGKILL)
        home.finish(joiner, code=1)
        assert torch.load(beta.files / "lent/interrupted.pt")["iteration"] > 0
    else:
        home.finish(run, joiner)
        assert "hosts: ['alpha', 'beta']" in run.output


def connect_by_cable(home, *hosts):
    """Give two hosts a device "slow", with 10 ms of latency each way."""
    cable = [sys.executable, ROOT / "benchmarks/delay.py", "0.01", *(each.pid for each in hosts)]
    home.enter_context(Program(*cable, cwd=ROOT)).wait_for("ready")
    for host in hosts:
        host.sh("ip link set slow up")


def test_one_port_is_enough_behind_nat_with_latency_and_packet_loss(home):
    alpha, beta, router, laptop = home.lan.hosts
    alpha.admit_only(29400)
    beta.admit_only()
    # The laptop reaches the others only through the router, over a slow cable that loses packets.
    connect_by_cable(home, router, laptop)
    laptop.sh("ip link del eth0; ip addr add 192.168.7.2/24 dev slow")
    router.sh("""
        ip addr add 192.168.7.1/24 dev slow; echo 1 > /proc/sys/net/ipv4/ip_forward
        nft 'table ip nat { chain out { type nat hook postrouting priority 100; oif eth0 masquerade; }; }'
        nft 'table ip loss { chain on { type filter hook forward priority 0; numgen random mod 200 0 drop; }; }'
    """)
    laptop.sh("ip route add 10.9.0.0/24 via 192.168.7.1")
    run = home.share("--nodes", "3", env={"HETERO_TIMEOUTS": "{}"})
    run.wait_for("waiting for 3 machines")
    joiners = [home.join(host, env={"HETERO_TIMEOUTS": "{}"}) for host in (beta, laptop)]
    home.wait_for_ranks(3)
    home.stop()
    home.finish(run, *joiners)
    assert run.output.count("are connected through the coordinator's port") == 3, run.output
    assert "was lost" not in run.output
    home.assert_same_as_one_process()


def test_a_machine_that_reaches_the_port_only_through_ssh(home):
    alpha, beta, *_ = home.lan.hosts
    alpha.admit_only(22)
    beta.admit_only()
    key, sshd = home.lan.folder / "key", need_program("sshd", "/usr/sbin/sshd")
    alpha.sh(f"ssh-keygen -q -t ed25519 -N '' -f {key}; mount -t tmpfs none /run; mkdir /run/sshd")
    settings = [f"-oAuthorizedKeysFile={key}.pub", "-oStrictModes=no", "-oPidFile=none", "-oPermitRootLogin=yes"]
    home.start(alpha, sshd, "-D", "-e", "-f", "/dev/null", "-h", key, *settings).wait_for("listening")
    settings = ["-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-F", "/dev/null", "-i", key]
    home.start(beta, "ssh", "-v", "-N", *settings, "-L", "29400:localhost:29400", "alpha").wait_for(
        "forwarding listening"
    )
    run, joiner = home.share(), home.join(beta)
    home.wait_for_ranks(2)
    home.stop()
    home.finish(run, joiner)
    assert "through the coordinator's port" in run.output
    home.assert_same_as_one_process()


def test_ipv6_alone_with_pytorch_lightning_the_rich_bar_and_a_batch_of_one(home):
    alpha, beta, gamma, _ = hosts = home.lan.hosts
    for number, host in enumerate(hosts, 1):
        host.sh(f"ip addr flush dev eth0 to {host.address}; ip addr add fd00::{number}/64 dev eth0 nodad")
    options = {"package": "pytorch_lightning", "rich": True, "batch_size": 1, "trainer": {"accumulate_grad_batches": 6}}
    need((rich := Path(sys.prefix, "rich")).exists(), "the copy of Rich that `make` installs")
    env = {"PYTHONPATH": str(rich)}
    run, first, second = home.share(env=env, **options), home.join(beta, env=env), home.join(gamma, env=env)
    home.wait_for_ranks(3)
    signal_all(gamma, signal.SIGKILL)
    home.wait_for_ranks(2)
    # A guest is rank 0 only until the launching machine has a worker again.
    signal_all(alpha, signal.SIGKILL, "remote.worker")
    home.wait_for_ranks(1, beta)
    home.wait_for_ranks(2)
    home.stop()
    home.finish(run, first)
    assert second.finish() == -9
    assert ("[fd00::1]:29400" in first.output, "━" in run.output) == (True, True)
    assert "through the coordinator's port" not in run.output
    assert (home.steps(alpha)[-1][2], os.listdir(beta.files / "lent")) == (0, [])
    home.assert_same_as_one_process()


def test_a_laptop_that_has_slept_finds_the_run_at_its_new_address(home):
    alpha, _, _, laptop = home.lan.hosts
    run, joiner = home.share(), home.join(laptop)
    home.wait_for_ranks(2)
    laptop.sh("ip link set eth0 down")
    signal_all(laptop, signal.SIGSTOP)
    home.wait_for_ranks(1)
    alpha.sh("ip addr del 10.9.0.1/24 dev eth0; ip addr add 10.9.0.77/24 dev eth0")
    laptop.sh("ip link set eth0 up")
    signal_all(laptop, signal.SIGCONT)
    home.wait_for_ranks(2)
    home.stop()
    home.finish(run, joiner)
    assert "at 10.9.0.77:29400" in joiner.output
    assert os.listdir(laptop.files / "lent") == []
    home.assert_same_as_one_process()


def test_a_survivor_saves_a_checkpoint_when_the_launching_machine_dies(home):
    alpha, beta, *_ = home.lan.hosts
    run, joiner = home.share("--coordinator", "alpha:29555"), home.join(beta)
    assert JoinCode.decode(home.code)[1:] == (29555, ("alpha", alpha.address, "172.17.0.1"))
    home.wait_for_ranks(2)
    signal_all(alpha, signal.SIGKILL)
    home.finish(joiner, code=1)
    assert run.finish() == -9
    (checkpoint,) = (beta.files / "lent").iterdir()
    assert re.search(rf"copy \S+/{checkpoint.name} to a machine that has the script", joiner.output), joiner.output
    shutil.copy(checkpoint, alpha.files / "project/saved.ckpt")
    before = len(home.steps(alpha))
    resumed = home.launch(alpha, ckpt_path="saved.ckpt")
    home.wait_for_ranks(1)
    home.stop()
    home.finish(resumed)
    assert home.steps(alpha)[before - 1][1] - home.steps(alpha)[before][1] in (-1, 0, 1), "at most one step is lost"
    home.assert_same_as_one_process(tolerance=1e-6)  # Lightning loads the weights before it converts them to float64.
    home.lan.wait_until_quiet()


def test_a_machine_that_lacks_a_file_or_a_package_or_freezes_as_it_starts_does_not_disturb_the_run(home):
    alpha, beta, gamma, _ = home.lan.hosts
    (alpha.files / "project").mkdir()
    (alpha.files / "project/data.txt").touch()
    (package := home.lan.folder / "site-packages/my_tools-1.2.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: my-tools\nVersion: 1.2\n")
    (package / "top_level.txt").write_text("tools\n")
    (package.parent / "tools.py").touch()
    (gamma.files / "lent").mkdir()
    (gamma.files / "lent/data.txt").touch()
    env = {"PYTHONPATH": str(package.parent)}
    run = home.share(files=["data.txt"], imports=["tools"], env=env)
    joiner, lacking = home.join(beta, env=env), home.join(gamma)
    while not any("remote.worker" in line for line in gamma.processes().values()):
        time.sleep(0.02)
    signal_all(gamma, signal.SIGSTOP, "remote.worker")
    run.wait_for("a new worker on gamma has been frozen")
    for program in (run, joiner):
        program.wait_for("No such file or directory: 'data.txt'")
    joiner.wait_for("data files are not sent")
    lacking.wait_for("pip install my-tools==1.2")
    (beta.files / "lent/data.txt").touch()
    home.wait_for_ranks(2)
    home.stop()
    home.finish(run, joiner)
    begun = [step for _, step, *_ in home.steps(alpha)]
    assert begun == list(range(len(begun)))
    home.assert_same_as_one_process()


STRANGER = """
import os, resource, socket, struct, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
for data in (os.urandom(1 << 16), struct.pack("<IQ", 1 << 23, 1 << 60), b"GET / HTTP/1.0\\r\\n\\r\\n"):
    with socket.create_connection(("alpha", 29400), 10) as end:
        try:
            end.sendall(data)
            assert end.recv(100) == b""
        except ConnectionError:
            pass
idle = [socket.create_connection(("alpha", 29400), 30) for _ in range(1000)]
print("holding")
time.sleep(600)
"""


def test_strangers_and_other_versions_are_refused_and_a_machine_joins_beside_them(home):
    alpha, beta, gamma, laptop = home.lan.hosts
    run, code = home.share(), home.code
    home.start(laptop, sys.executable, "-c", STRANGER).wait_for("holding")
    (agent,) = [pid for pid, line in alpha.processes().items() if "control.server" in line]
    assert len(os.listdir(f"/proc/{agent}/fd")) < 200

    home.code = JoinCode.decode(code)._replace(secret=bytes(16)).encode()
    home.finish(wrong := home.join(gamma), code=1)
    assert "has a different join code" in wrong.output
    home.code = code[:-3]
    home.finish(cut := home.join(gamma), code=2)
    assert "incomplete or mistyped" in cut.output

    home.code = code
    (old := home.lan.folder / "old/torch-2.8.0.dist-info").mkdir(parents=True)
    (old / "METADATA").write_text("Name: torch\nVersion: 2.8.0\n")
    home.finish(other := home.join(gamma, env={"PYTHONPATH": str(old.parent)}), code=1)
    assert re.search(r"torch is \S+ on alpha but 2.8.0 on this machine. Run `pip install torch==", other.output)

    joiner = home.join(beta)
    home.wait_for_ranks(2)
    home.stop()
    home.finish(run, joiner)
    assert "gamma" not in run.output
    home.assert_same_as_one_process()


def test_a_loss_under_16_mixed_over_a_vpn(home):
    alpha, beta, *_ = home.lan.hosts
    connect_by_cable(home, alpha, beta)
    alpha.sh("ip addr add 100.64.0.1/32 dev slow; ip route add 100.64.0.0/10 dev slow")
    beta.sh("ip link del eth0; ip addr add 100.70.0.2/32 dev slow; ip route add 100.64.0.0/10 dev slow")
    run, joiner = home.share(trainer={"precision": "16-mixed"}), home.join(beta)
    home.wait_for_ranks(2)
    signal_all(beta, signal.SIGKILL, "remote.worker")
    home.wait_for_ranks(1)
    home.wait_for_ranks(2)
    home.stop()
    home.finish(run, joiner)
    home.assert_same_as_one_process(tolerance=0.05)
