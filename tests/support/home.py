"""Runs `support.paced` on the machines of a `Lan`, as people do at home, and compares it with one process."""

import json
import os
import re
import runpy
import shutil
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import torch

from support import models
from support.command import HETERO

SCRIPT = Path(__file__).with_name("paced.py")
SHORT_WAITS = {"HETERO_TIMEOUTS": json.dumps({"silence": 4, "frozen_worker": 2})}


def signal_all(host, number, phrase=""):
    """Signal each process on ``host`` that has ``phrase`` in its command line."""
    pids = [pid for pid, line in host.processes().items() if phrase in line]
    assert pids
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


class Home(ExitStack):
    def __init__(self, lan):
        super().__init__()
        self.lan, self.options, self.code = lan, {}, None
        self._programs = []

    def launch(self, host, *arguments, env=None, **options):
        """Copy the project to ``host``, and run `hetero launch` there."""
        (project := host.files / "project").mkdir(exist_ok=True)
        shutil.copy(SCRIPT, project / "train.py")
        shutil.copy(models.__file__, project / "net.py")
        self.options = options
        line = [HETERO, "launch", *arguments, "train.py", self.lan.folder, json.dumps(options)]
        return self.start(host, *line, cwd="project", env=env)

    def share(self, *arguments, **options):
        program = self.launch(self.lan.hosts[0], "--share", *arguments, **options)
        program.wait_for("hetero join ")
        self.code = re.search(r"hetero join (\w+)\n", program.output)[1]
        return program

    def join(self, host, *arguments, env=None):
        return self.start(host, HETERO, "join", *arguments, self.code, cwd="lent", env=env)

    def start(self, host, *command, env=None, **options):
        self._programs.append(self.enter_context(host.start(*command, env=SHORT_WAITS | (env or {}), **options)))
        return self._programs[-1]

    def steps(self, host):
        """The fit, the step, the rank and the number of ranks, for each step that a rank on ``host`` has begun."""
        path = self.lan.folder / f"{host.name}.steps"
        rows = map(str.split, path.read_text().split("\n")[:-1] if path.exists() else ())
        return [(int(stop[4:]), *map(int, numbers)) for stop, *numbers in rows]

    def wait_for_ranks(self, count, host=None, timeout=90):
        """Wait until ``host`` has begun several more steps in a row with so many ranks."""
        host, deadline = host or self.lan.hosts[0], time.monotonic() + timeout
        earlier = len(self.steps(host))
        while [each[3] for each in self.steps(host)[earlier:][-8:]] != [count] * 8:
            is_running = any(each.process.poll() is None for each in self._programs)
            assert is_running, self.outputs
            assert time.monotonic() < deadline, f"{self.steps(host)[-3:]}\n{self.outputs}"
            time.sleep(0.1)

    def stop(self, number=0):
        (self.lan.folder / f"stop{number}").touch()

    @property
    def outputs(self):
        return "\n=====\n".join(each.output for each in self._programs)

    def finish(self, *programs, code=0):
        assert [each.finish(90) for each in programs] == [code] * len(programs), self.outputs

    def assert_same_as_one_process(self, host=None, number=0, tolerance=1e-10, **changed):
        found = torch.load((host or self.lan.hosts[0]).files / f"project/result{number}.pt")
        arguments = ["train.py", str(self.lan.folder), json.dumps(self.options | changed)]
        sys.modules["net"] = models
        with mock.patch.object(sys, "argv", arguments):
            train = runpy.run_path(str(SCRIPT))["train"]
        _, expected = train(None, max_epochs=found["epochs"], logger=False, enable_checkpointing=False, devices=1)
        torch.testing.assert_close(found["weights"], expected, atol=tolerance, rtol=tolerance)
