"""Machines on one switch, as namespaces, with no route out.

Each has its own host name, which resolves to loopback on itself, and a Docker bridge with the same address as
every other's. Each sees only its own files under `Lan.disk`.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from support.processes import ROOT, Program
from support.requirements import need, need_program

NAMES = ("alpha", "beta", "gamma", "laptop")


@cache
def can_make_namespaces():
    if not all(map(shutil.which, ["unshare", "nsenter", "ip", "mount"])):
        return False
    trial = ["unshare", "--net", "--uts", "--mount", "ip", "link", "add", "switch", "type", "bridge"]
    return subprocess.run(trial, capture_output=True, check=False).returncode == 0


def need_namespaces():
    need(can_make_namespaces(), "iproute2 and the right to make network and mount namespaces")


class Host:
    def __init__(self, lan, number, holder):
        self.name, self.address, self.pid = NAMES[number], f"10.9.0.{number + 1}", holder.process.pid
        self.files = lan.folder / self.name
        """What this host sees as `Lan.disk`."""
        self.enter = ["nsenter", "--target", str(self.pid), "--net", "--uts", "--mount"]
        self._lan = lan

    def sh(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True, timeout=60)

    def admit_only(self, *ports):
        """Drop all inbound traffic, except answers and that to these TCP ports."""
        rules = ["iif lo", "ct state established", *(f"tcp dport {port}" for port in ports)]
        chain = "type filter hook input priority 0; policy drop; " + "".join(f"{each} accept; " for each in rules)
        self.sh(f"{need_program('nft')} 'table inet wall {{ chain input {{ {chain} }}; }}'")

    def start(self, *command, cwd=".", env=None):
        """A `Program`, in a folder of this host's disk."""
        (self.files / cwd).mkdir(parents=True, exist_ok=True)
        disk = self._lan.disk
        inside = [*self.enter, "env", "--chdir", disk / cwd]
        own = {"HOME": str(disk), "RAY_TMPDIR": str(disk), "TMPDIR": str(disk / "tmp"), "OMP_NUM_THREADS": "1"}
        return Program(*inside, *command, cwd=ROOT, env=own | (env or {}))

    def python(self, *arguments, **options):
        return self.start(sys.executable, *arguments, **options)

    def processes(self):
        """The command lines of all that run here, whatever their session."""
        own, found = Path(f"/proc/{self.pid}/ns/net").readlink(), {}
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                if (entry / "ns/net").readlink() == own and int(entry.name) != self.pid:
                    found[int(entry.name)] = (entry / "cmdline").read_text().replace("\0", " ")
            except OSError:
                continue
        return found


class Lan(ExitStack):
    def __enter__(self):
        with ExitStack() as stack:
            # Short, since Ray makes sockets in it.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lan", dir="/tmp")))
            self.disk = self.folder / "d"
            self.disk.mkdir()
            switch = self._hold(stack).process.pid
            on_switch = ["nsenter", "--target", str(switch), "--net", "sh", "-ec"]
            subprocess.run([*on_switch, "ip link add switch type bridge; ip link set switch up"], check=True)
            self.hosts = [Host(self, number, self._hold(stack)) for number in range(len(NAMES))]
            for host in self.hosts:
                stack.callback(_kill_all, host)
                cable = f"ip link add {host.name} type veth peer name eth0 netns {host.pid}"
                subprocess.run([*on_switch, f"{cable}; ip link set {host.name} master switch up"], check=True)
                self._set_up(host)
            self.push(stack.pop_all())
        return self

    def wait_until_quiet(self, phrase="", timeout=20):
        """Fail unless every process with ``phrase`` in its command line ends."""
        deadline = time.monotonic() + timeout
        while left := [line for host in self.hosts for line in host.processes().values() if phrase in line]:
            assert time.monotonic() < deadline, f"still running: {left}"
            time.sleep(0.2)

    def _hold(self, stack):
        holder = stack.enter_context(
            Program("unshare", "--net", "--uts", "--mount", "sh", "-c", "echo held; exec sleep 3600", cwd=ROOT)
        )
        holder.wait_for("held")
        return holder

    def _set_up(self, host):
        (host.files / "tmp").mkdir(parents=True)
        names = (f"{'127.0.1.1' if other is host else other.address} {other.name}\n" for other in self.hosts)
        (host.files / "hosts").write_text("127.0.0.1 localhost\n" + "".join(names))
        host.sh(f"""
            hostname {host.name}; ip link set lo up
            ip link add docker0 type veth peer name container; ip addr add 172.17.0.1/16 dev docker0
            ip link set docker0 up; ip link set container up
            ip addr add {host.address}/24 dev eth0; ip link set eth0 up
            mount --bind {host.files / "hosts"} /etc/hosts; mount --bind {host.files} {self.disk}
        """)


def _kill_all(host):
    while pids := host.processes():
        subprocess.run(["kill", "-KILL", *map(str, pids)], capture_output=True, check=False)
        time.sleep(0.05)
