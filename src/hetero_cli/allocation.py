"""This module finds the nodes of the current SLURM or PBS job, and builds the commands that start a script on them."""

import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import click
from typing_extensions import override

from hetero_cli.node_commands import NodeCommands
from hetero_cli.placement import TOKEN, Placement

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PALS_RANKID")
_SPECIAL_STEPS = 0xFFFFFFF0  # SLURM numbers the batch script and an interactive shell from here up.
_PER_NODE_VARIABLES = re.compile(r"PBS_.*|HOST(NAME)?|TMPDIR|NCPUS|OMP_NUM_THREADS|.*_VISIBLE_DEVICES|ZE_AFFINITY_MASK")
# srun reads these as options, and would then ask for one task's part of a node, or for the whole job's GPUs.
_RESOURCE_VARIABLES = re.compile(
    r"(SLURM|SRUN)_((CPUS|GPUS|MEM|NTASKS|TRES)_PER_\w+|GPUS|(GPU|TRES)_BIND|EXACT)(_\w+_GROUP_\d+)?"
)


class Allocation(ABC):
    hosts: list[str]
    here: str | None
    """This machine has this name in `hosts`. It is ``None`` on a login node."""

    def prepare_launch(
        self, placement: Placement, script: str, arguments: Sequence[str]
    ) -> tuple[Placement, NodeCommands]:
        """Return ``placement`` with the job's coordinator, and the commands that run the script on the other nodes."""
        os.environ[TOKEN] = os.environ.get(TOKEN) or secrets.token_hex(16)
        coordinator = (socket.gethostname(), _free_port()) if self.here else (self.hosts[0], _likely_port())
        placement = replace(placement, coordinator=coordinator, nodes=len(self.hosts))
        devices = ["--devices", placement.devices] if placement.devices else []
        launch = [sys.executable, "-P", "-m", "hetero_cli", "launch", *devices, *placement.rendezvous_options()]
        click.echo(f"hetero: running on the {len(self.hosts)} node(s) of this job.", err=True)
        return placement, self._helpers([*launch, "--", script, *arguments])

    @abstractmethod
    def _helpers(self, command: list[str]) -> NodeCommands: ...


class Slurm(Allocation):
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._name = f"hetero-{secrets.token_hex(4)}"
        lists = [environ[f"SLURM_JOB_NODELIST_HET_GROUP_{n}"] for n in range(int(environ.get("SLURM_HET_SIZE", 0)))]
        self._is_heterogeneous = bool(lists)
        self._job = environ.get("SLURM_JOB_ID", "")
        self._groups = [_expanded(each) for each in lists or [environ["SLURM_JOB_NODELIST"]]]
        self.hosts = list(dict.fromkeys(host for group in self._groups for host in group))
        self.here = _own_host(self.hosts, environ.get("SLURMD_NODENAME"))

    def forward_signal(self, number: int) -> bool:
        """Signal this launch's job steps, and return whether that worked. srun itself would kill them on SIGTERM."""
        ask = [_program("squeue"), "--steps", "--noheader", f"--user={os.getuid()}", "--format=%i %j"]
        rows = (line.split() for line in subprocess.run(ask, capture_output=True, text=True).stdout.splitlines())
        steps = [row[0] for row in rows if row[1:] == [self._name]]
        return bool(steps) and not subprocess.run([_program("scancel"), f"--signal={number}", *steps]).returncode

    @override
    def _helpers(self, command: list[str]) -> NodeCommands:
        srun = ["env", *(word for name in os.environ if _RESOURCE_VARIABLES.fullmatch(name) for word in ("-u", name))]
        # One task has the whole of each node, and starts the ranks there.
        srun += [_program("srun"), "--ntasks-per-node=1", "--overlap", "--cpu-bind=none", "--export=ALL"]
        # A site's defaults may kill the other tasks once one has ended, while rank 0 goes on or saves.
        srun += ["--wait=0", "--kill-on-bad-exit=0", "--no-kill", f"--job-name={self._name}"]
        commands, started = [], {self.here}
        for number, group in enumerate(self._groups):
            waiting = [host for host in group if host not in started]
            started.update(waiting)
            gpus = self._gpus_to_ask_for(number)
            # A step over several nodes would divide its GPUs as it likes.
            for hosts in filter(None, [[host] for host in waiting] if gpus else [waiting]):
                options = [f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", f"--nodelist={','.join(hosts)}"]
                options += [f"--het-group={number}"] * self._is_heterogeneous
                options += [f"--gpus={count}"] if (count := gpus.get(hosts[0])) else []
                commands.append([*srun, *options, *command])
        return NodeCommands(commands)

    def _gpus_to_ask_for(self, group: int) -> dict[str, int]:
        """Return each node's GPU count, if the job asked for GPUs by task or in total. A step would inherit that."""
        job = _scontrol("job", "--details", self._job + f"+{group}" * self._is_heterogeneous)
        if not re.search(r"\bTresPer(Job|Task)=\S*gpu", job):
            return {}
        return {
            host: sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)\(", resources)))
            for nodes, resources in re.findall(r"\bNodes=(\S+) CPU_IDs=.* GRES=(\S*)", job)
            for host in _expanded(nodes)
        }


class Pbs(Allocation):
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._slots = Path(environ["PBS_NODEFILE"]).read_text().split()
        self.hosts = list(dict.fromkeys(self._slots))
        self.here = _own_host(self.hosts, None) or self.hosts[0]

    @override
    def _helpers(self, command: list[str]) -> NodeCommands:
        """Run ``command`` from a private file: pbsdsh passes on no variables, and others can read a command line."""
        pbsdsh = _program("pbsdsh")
        shared = (name for name in os.environ if name.isidentifier() and not _PER_NODE_VARIABLES.fullmatch(name))
        lines = [f"export {name}={shlex.quote(os.environ[name])}" for name in shared]
        lines += [f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(command)}"]
        with tempfile.NamedTemporaryFile("w", prefix=".hetero-", suffix=".sh", dir=os.getcwd(), delete=False) as file:
            file.write("\n".join(lines) + "\n")
        slots = [self._slots.index(host) for host in self.hosts if host != self.here]
        return NodeCommands([[pbsdsh, "-n", str(slot), "--", "/bin/sh", file.name] for slot in slots], file.name)


def find(environ: Mapping[str, str]) -> Allocation | None:
    """Return the current job if it has other nodes on which no launcher has started the script, or else ``None``."""
    is_step = 0 <= int(environ.get("SLURM_STEP_ID", -1)) < _SPECIAL_STEPS
    if any(name in environ for name in _RANK_VARIABLES) or (is_step and environ.get("SLURM_NTASKS", "1") != "1"):
        return None
    found: Allocation
    # salloc gives a heterogeneous job a list for each group, and no other.
    if environ.keys() & {"SLURM_JOB_NODELIST", "SLURM_HET_SIZE"} and not is_step:
        found = Slurm(environ)
    elif os.path.isfile(environ.get("PBS_NODEFILE", "")):
        found = Pbs(environ)
    else:
        return None
    return None if found.hosts == [found.here] else found


def _expanded(nodelist: str) -> list[str]:
    return _scontrol("hostnames", nodelist).split() if "[" in nodelist else nodelist.split(",")


def _scontrol(*what: str) -> str:
    result = subprocess.run([_program("scontrol"), "show", *what], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise click.ClickException(f"`scontrol show {' '.join(what)}` failed: {result.stderr.strip()}")
    return result.stdout


def _own_host(hosts: list[str], name: str | None) -> str | None:
    short = socket.gethostname().partition(".")[0]
    return next((host for host in hosts if host == name or host.partition(".")[0] == short), None)


def _program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise click.ClickException(
            f"This job has other nodes, but {name} is not on the PATH to start them. Add it, or start the script "
            "with mpiexec."
        )
    return path


def _free_port() -> int:
    with socket.create_server(("", 0)) as spare:
        return int(spare.getsockname()[1])


def _likely_port() -> int:
    """Guess a free port on another machine, from below the range of ephemeral ports."""
    return 15000 + secrets.randbelow(15000)
