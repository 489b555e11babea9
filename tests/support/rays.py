"""A real Ray cluster on the hosts of a `Lan`, with token authentication."""

import os
import secrets
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

RAY = Path(sys.executable).with_name("ray")
HEAD = "10.9.0.1"


@contextmanager
def running(lan, cpus=(2, 1, 1), env=None):
    """The environment that a driver needs. Each node runs in a folder of its own."""
    environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}
    # Otherwise the server for ray:// now and then dies as it forks.
    env = {"GRPC_ENABLE_FORK_SUPPORT": "0"} | (env or {})
    if "PYTEST_CURRENT_TEST" in os.environ:
        # Ray lowers its workers' priority, and the tests that run beside these would starve them.
        env["RAY_worker_niceness"] = "0"
    with ExitStack() as stack:

        def start(host, count, *options):
            options += (f"--node-ip-address={host.address}", f"--num-cpus={count}", "--object-store-memory=200000000")
            program = host.start(RAY, "start", "--block", *options, cwd=f"{host.name}-node", env=environment | env)
            return stack.enter_context(program)

        start(lan.hosts[0], cpus[0], "--head", "--include-dashboard=false").wait_for("--block")
        others = [start(host, n, f"--address={HEAD}:6379") for host, n in zip(lan.hosts[1:], cpus[1:], strict=False)]
        for program in others:
            program.wait_for("--block")
        yield environment


@contextmanager
def node(host, environment, *options):
    """One more node, which tells the head when it leaves."""
    options += (f"--address={HEAD}:6379", f"--node-ip-address={host.address}", "--num-cpus=1")
    with host.start(RAY, "start", "--block", "--object-store-memory=200000000", *options, env=environment) as program:
        program.wait_for("--block")
        yield
        program.process.terminate()
        program.finish(60)
