"""`hetero submit`, and `hetero launch` inside a scheduler's job."""

import json
import os
import re
import shlex
import signal
import sys
import time

import psutil
import pytest
import torch

from hetero_cli import allocation
from support import nodes, slurm
from support.command import HETERO, STOCK_SCRIPT, finished, invoke, json_in
from support.lan import Lan, need_namespaces
from support.processes import run

ODD = ["a b", "it's", '"; touch ran; "', "$(touch ran)", "*", "", "two\n#SBATCH --nodes=9\n#PBS -q x", "--devices"]


@pytest.fixture
def lan():
    need_namespaces()
    with Lan() as lan:
        (lan.folder / "shared dir").mkdir()
        (lan.folder / "shared dir/train.py").write_text(STOCK_SCRIPT)
        yield lan


def assert_trained(lan, ranks, arguments):
    result = torch.load(lan.folder / "shared dir/result.pt")
    assert (result["ranks"], result["arguments"]) == (ranks, arguments)
    torch.testing.assert_close(result["weights"], nodes.reference(lan.folder, 2))
    assert not (lan.folder / "shared dir/ran").exists()
    lan.wait_until_quiet("python")


def in_shared_folder(lan, *command, env, host=0):
    return lan.hosts[host].start("env", "--chdir", lan.folder / "shared dir", *command, env=env)


@pytest.mark.external
def test_a_submitted_slurm_job_trains_on_all_of_its_nodes(lan):
    name = 'it\'s a "$run" #1'
    with slurm.running(lan) as environment:
        refused = in_shared_folder(lan, HETERO, "submit", "--queue", "absent", "train.py", env=environment)
        assert "sbatch refused" in finished(refused, 1)
        options = ["--nodes", "3", "--name", name, "--time", "0:10:00", "--global-batch-size", "12", "--json"]
        (lan.folder / "shared dir/train.py").write_text(STOCK_SCRIPT.replace("12 // self.trainer.world_size", "6"))
        job = json_in(finished(in_shared_folder(lan, HETERO, "submit", *options, "train.py", *ODD, env=environment)))
        ask = ["squeue", "--noheader", "--states=all", f"--jobs={job['job']}", "--format=%T %j"]
        deadline = time.monotonic() + 300
        while (state := finished(lan.hosts[0].start(*ask, env=environment))).startswith(("PEND", "RUN", "COMPLETING")):
            assert time.monotonic() < deadline
            time.sleep(1)
        assert state == f"COMPLETED {name}\n", (lan.folder / f"shared dir/slurm-{job['job']}.out").read_text()
    assert_trained(lan, 3, ODD)


@pytest.mark.external
@pytest.mark.parametrize("host", [0, 3], ids=["on a node", "on a login node"])
def test_sigterm_to_launch_in_a_heterogeneous_job_leaves_a_checkpoint(lan, host):
    script = STOCK_SCRIPT.replace("max_epochs=2", "max_epochs=-1").replace(
        "(Net):", '(Net):\n    def on_train_epoch_end(self):\n        print("an epoch on", self.trainer.world_size)\n'
    )
    (lan.folder / "shared dir/train.py").write_text(script)
    salloc = ["salloc", "--nodelist=alpha", "--ntasks=2", ":", "--nodelist=beta,gamma", "--nodes=2"]
    with (
        slurm.running(lan) as environment,
        in_shared_folder(lan, *salloc, HETERO, "launch", "train.py", env=environment, host=host) as program,
    ):
        program.wait_for("an epoch on 3")
        (launch,) = psutil.Process(program.process.pid).children()
        launch.send_signal(signal.SIGTERM)
        assert program.finish(60) == 143, program.output[-3000:]
    (checkpoint,) = lan.folder.glob("shared dir/**/interrupted.ckpt")
    assert torch.load(checkpoint)["hetero"]["world_size"] == 3
    lan.wait_until_quiet("python")


GPU_NODES = """
GresTypes=gpu
WaitTime=1
KillOnBadExit=1
NodeName=alpha,beta,gamma NodeAddr=10.9.0.[1-3] CPUs=4 Gres=gpu:a100:2
"""
ON_OTHER_NODES = """
import os, subprocess, sys
from hetero_cli import allocation

for command in allocation.find(os.environ)._helpers(["sh", "-c", sys.argv[1]]).commands:
    subprocess.run(command)
"""


@pytest.mark.external
def test_the_other_nodes_get_all_that_the_job_has_there_and_end_in_their_own_time(lan):
    (lan.folder / "gres.conf").write_text("Name=gpu Type=a100 File=/dev/zero,/dev/full\n")
    report = "echo has $(hostname) $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES"
    cases = [
        ("-N3 --ntasks-per-node=2 -c2 --gpus-per-task=1", report, ["beta 4 0,1", "gamma 4 0,1"]),
        ("-N3 --gpus=5", report, ["beta 1 0,1", "gamma 1 0"]),
        ("-N2 --gpus=4 --ntasks-per-gpu=1", report, ["beta 2 0,1"]),
        ("-N2 --gres=gpu:2", report, ["beta 1 0,1"]),
        ("-w alpha : -w beta -n2 --gpus-per-task=a100:1 : -w gamma", report, ["beta 2 0,1", "gamma 1"]),
        ("-N3", f"[ $(hostname) = beta ] && exit 1; sleep 4; {report}", ["gamma 1"]),
    ]
    with slurm.running(lan, GPU_NODES) as environment:
        for request, script, expected in cases:
            # Later releases of srun read SLURM_CPUS_PER_TASK as 22.05 reads this.
            job = ["env", "SRUN_CPUS_PER_TASK=1", sys.executable, "-c", ON_OTHER_NODES, script]
            output = finished(lan.hosts[0].start("salloc", *request.split(), *job, env=environment), timeout=90)
            assert sorted(re.findall(r"^has (.*)", output, re.MULTILINE)) == expected, output


def test_a_pbs_job_with_stand_ins_for_qsub_and_pbsdsh(lan):
    (bin := lan.folder / "bin").mkdir()
    (listing := lan.folder / "nodefile").write_text("alpha\nalpha\nbeta\n")
    (bin / "qsub").write_text(f'#!/bin/sh\ncd /; PBS_NODEFILE={listing} sh "$1" >&2\necho "$?.server"\n')
    # Like the real one, it exits with 0 whatever becomes of its task.
    (bin / "pbsdsh").write_text(
        f'#!/bin/sh\n[ "$1 $2 $3 $(stat -c %a "$5")" = "-n 2 -- 600" ] || exec echo "error 15010 on spawn" >&2\n'
        f'shift 3\n{shlex.join(lan.hosts[1].enter)} env -i "$@" || echo "pbsdsh: task 0x00000000 exit status $?"\n'
    )
    for each in bin.iterdir():
        each.chmod(0o755)
    environment = {"PATH": f"{bin}:{os.environ['PATH']}"}
    submit = [HETERO, "submit", "--scheduler", "pbs", "--nodes", "2", "train.py", *ODD, "--fail"]
    assert "Job 7.server" in finished(in_shared_folder(lan, *submit, env=environment)), "the script's exit code"
    assert_trained(lan, 2, [*ODD, "--fail"])

    listing.write_text("alpha\nbeta\n")
    output = finished(in_shared_folder(lan, *submit, env=environment), timeout=60)
    assert "could not start on the job's other nodes" in output
    assert "Job 1.server" in output
    assert not list((lan.folder / "shared dir").glob(".hetero-*"))


@pytest.mark.parametrize(("status", "code"), [(0, 0), (7, 7), (256 + 9, 137)])
def test_a_tasks_exit_code_is_read_from_what_pbsdsh_prints(tmp_path, status, code):
    (pbsdsh := tmp_path / "pbsdsh").write_text(f"#!/bin/sh\necho pbsdsh: task 0x00000000 exit status {status}\n")
    pbsdsh.chmod(0o755)
    script = (
        f"from hetero_cli.node_commands import NodeCommands; print('code', NodeCommands([[{str(pbsdsh)!r}]]).run(bool))"
    )
    assert run(sys.executable, "-c", script, cwd=tmp_path).endswith(f"exit status {status}\ncode {code}\n")


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ("slurm", ["--job-name='a b'", "--nodes=2", "--gpus-per-node=4", "--time=36:00:00", "--partition=big", "-x y"]),
        ("pbs", ["-N a_b", "-l select=2:ncpus=16:ngpus=4", "-l walltime=36:00:00", "-q big", "-V", "-x y"]),
    ],
)
def test_a_dry_run_prints_the_job_and_writes_nothing(tmp_path, monkeypatch, scheduler, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    options = ["--name", "a b", "--nodes", 2, "--gpus", 4, "--time", "36:00:00", "--queue", "big", "--directive=-x y"]
    result = invoke("submit", "--scheduler", scheduler, "--dry-run", "--json", *options, "train.py", *ODD)
    directives, _, body = json.loads(result.stdout)["script"].partition("\n\n")
    assert set(expected) <= {line.partition(" ")[2] for line in directives.splitlines()}
    assert shlex.split(body)[-len(ODD) - 1 :] == ["train.py", *ODD]
    assert "\n#" not in body
    assert os.listdir() == ["train.py"]


def test_a_dry_run_after_the_scripts_name_submits_nothing():
    result = invoke("submit", "--scheduler", "slurm", __file__, "--dry-run")
    assert (result.exit_code, "Put --dry-run before the script" in result.output) == (2, True)


@pytest.mark.parametrize("option", [["--name", "a\nb"], ["--queue", " "], ["--time", "90"], ["--directive", "a\\"]])
def test_text_that_would_leave_its_directive_is_refused(option):
    result = invoke("submit", "--scheduler", "slurm", "--dry-run", *option, __file__)
    assert (result.exit_code, option[0] in result.output) == (2, True)


@pytest.mark.parametrize(
    ("more", "hosts"),
    [
        ({}, ["a", "b"]),
        ({"SLURM_STEP_ID": "4294967290"}, ["a", "b"]),
        ({"SLURM_JOB_NODELIST": "a"}, None),
        ({"SLURM_JOB_NODELIST": "b"}, ["b"]),
        ({"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2"}, None),
        ({"PMI_RANK": "0"}, None),
        ({"SLURM_HET_SIZE": "2"} | {f"SLURM_JOB_NODELIST_HET_GROUP_{n}": "ac"[n] for n in range(2)}, ["a", "c"]),
    ],
)
def test_only_a_job_whose_other_nodes_are_idle_is_spread(more, hosts):
    found = allocation.find({"SLURM_JOB_NODELIST": "a,b", "SLURMD_NODENAME": "a"} | more)
    assert (found and found.hosts) == hosts


def test_every_command_has_help_without_torch_or_ray(tmp_path):
    code = """
import sys
from hetero_cli.__main__ import main
for command in ([], *([name] for name in main.commands), *(["cluster", n] for n in main.commands["cluster"].commands)):
    assert main([*command, "--help"], standalone_mode=False) == 0
assert not {"torch", "ray", "plotly", "lightning"} & sys.modules.keys()
"""
    assert run(sys.executable, "-c", code, cwd=tmp_path).count("Usage:") == 14
