"""What the benchmarks share: contestants that stay up between rounds, and the table of results."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Listener
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent


def two_cores():
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        sys.exit("This benchmark pins a process to each of two cores, so it needs Linux and two cores.")
    return sorted(os.sched_getaffinity(0))[-2:]


def start(stack, *command, **options):
    # In this session on purpose: a new one would get its own share of the core from the scheduler.
    process = subprocess.Popen(list(map(str, command)), **options)
    stack.callback(process.wait)
    stack.callback(process.terminate)
    return process


def hogs(stack, core):
    """Two busy processes, which leave a third of ``core``."""
    processes = [start(stack, sys.executable, "-c", "while True: pass") for _ in range(2)]
    for process in processes:
        os.sched_setaffinity(process.pid, {core})
    return processes


def keep_moving(stack, processes, cores):
    """Move each to the other of two ``cores`` every 5 s."""
    done = threading.Event()

    def move():
        while not done.wait(5):
            for process in processes:
                os.sched_setaffinity(process.pid, set(cores) - os.sched_getaffinity(process.pid))

    (mover := threading.Thread(target=move)).start()
    stack.callback(mover.join)
    stack.callback(done.set)


class Contestant:
    """Ranks that run `timed.run` on request. Several ``commands`` are started together.

    Args:
        commands: Given the address to report to, the command lines that start the ranks.
        first: The arguments of `timed.run` for the processes' first fit. Each rank's result is kept in `first`.
    """

    def __init__(self, stack, size, commands, first=None):
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())
        listener = stack.enter_context(Listener(f"{self.folder}/socket"))
        listener._listener._socket.settimeout(1)
        variables = {"OMP_NUM_THREADS": "1", "FIRST_FIT": json.dumps(first or {"workload": "tiny MLP", "steps": 1})}
        options = {"env": os.environ | variables, "stdout": subprocess.DEVNULL, "cwd": self.folder}
        self.processes = [start(stack, *command, **options) for command in commands(listener.address)]
        ends = [stack.enter_context(self._accept(listener)) for _ in range(size)]
        ordered = sorted(((*end.recv(), end) for end in ends), key=lambda each: each[0])
        self.first, self._ranks = [result for _, result, _ in ordered], [end for *_, end in ordered]
        for process in self.processes:
            stack.callback(process.wait, 60)
        for rank in self._ranks:
            stack.callback(_dismiss, rank)

    def _accept(self, listener):
        for _ in range(300):
            with suppress(TimeoutError):
                return listener.accept()
            if any(process.poll() is not None for process in self.processes):
                sys.exit("A contestant ended as it started.")
        sys.exit("A contestant has not started in 5 minutes.")

    def run(self, workload, steps, **order):
        """What `timed.run` returns on each rank. ``steps`` may have a number for each."""
        for number, rank in enumerate(self._ranks):
            rank.send({"workload": workload, "steps": steps if isinstance(steps, int) else steps[number], **order})
        return [rank.recv() for rank in self._ranks]


def _dismiss(rank):
    with suppress(ConnectionError):
        rank.send(None)


def worker(address, strategy, cores):
    return [sys.executable, HERE / "worker.py", address, strategy, *cores]


def together(stack, strategy, cores, first=None):
    """The ranks of one run, a core each."""
    return Contestant(stack, len(cores), lambda address: [worker(address, strategy, cores)], first)


def apart(stack, cores):
    """A run on each core. A lone rank of "hetero" has its allocator setting, which makes for the higher limit."""
    return Contestant(stack, len(cores), lambda address: [worker(address, "hetero", [core]) for core in cores])


def speed(result, warm_up):
    """Samples a second."""
    ends = result["ends"][warm_up - 1 :]
    return result["batch"] * (len(ends) - 1) / (ends[-1] - ends[0])


def interleaved(cases, rounds, label, seconds=float("inf")):
    """For each round, the figures of all ``cases``, which are functions that return dicts. Their order turns.

    After the first, no round starts that would end beyond ``seconds``, going by the rounds so far.
    """
    results, started = [], time.monotonic()
    for number in range(rounds):
        if number and (time.monotonic() - started) * (number + 1) / number > seconds:
            break
        turn, result = number % len(cases), {}
        for case in cases[turn:] + cases[:turn]:
            result |= case()
        print(f"{label}, round {number + 1}:", ", ".join(f"{k} {v:.5g}" for k, v in sorted(result.items())), flush=True)
        results.append(result)
    return results


def spread(values, form):
    values = list(values)
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


class Targets(ExitStack):
    """Prints each result beside its target. A miss makes the exit status 1."""

    missed = False

    def check(self, what, values, form, least=None, most=None):
        values = list(values)
        met = median(values) >= least if most is None else median(values) <= most
        target = f"at least {least:{form}}" if most is None else f"at most {most:{form}}"
        print(f"| {what} | {spread(values, form)} | {target}{'' if met else ', MISSED'} |", flush=True)
        self.missed |= not met

    def __exit__(self, *error):
        super().__exit__(*error)
        if self.missed and not error[0]:
            sys.exit(1)


def ratios(rounds, over, under):
    return [each[over] / each[under] for each in rounds]
