"""Speed over a slow link between two namespaces, and what compression does to accuracy.

Needs Linux, two cores, the right to make namespaces, and an otherwise idle machine. docs/performance.md explains
the method.
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from statistics import fmean, median

from harness import HERE, Contestant, Targets, interleaved, ratios, speed, spread, start, together, two_cores, worker

sys.path.append(str(HERE.parent / "tests"))
from support.lan import Lan, can_make_namespaces

CORES = two_cores()
COMPRESSIONS = ("bf16", "powersgd")
DEEP_MLP_BITS = 32 * (16 * 513 * 512 + 65 * 512 + 513 * 10)
ON_THE_WIRE = 1.05  # For the headers of Ethernet, IP and TCP.
IDLE_CALLERS = """
import resource, socket, time
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
idle = [socket.create_connection(("alpha", 29500)) for _ in range(1000)]
print("holding")
time.sleep(600)
"""


def across(stack, lan, strategy, port):
    """A rank on each of two hosts."""

    def command(address, node):
        settings = f"MASTER_ADDR={lan.hosts[0].address} MASTER_PORT={port} WORLD_SIZE=2 GLOO_SOCKET_IFNAME=eth0"
        settings += f" RANK={node} HETERO_TOKEN=secret" if strategy == "hetero" else f" NODE_RANK={node} LOCAL_RANK=0"
        return [*lan.hosts[node].enter, "env", *settings.split(), *worker(address, strategy, [CORES[node]])]

    return Contestant(stack, 2, lambda address: [command(address, node) for node in range(2)])


def delayed(stack, seconds):
    """Two hosts whose link takes so many ``seconds`` each way."""
    lan = stack.enter_context(Lan())
    pids = [host.pid for host in lan.hosts[:2]]
    cable = start(stack, *lan.hosts[3].enter, sys.executable, HERE / "delay.py", seconds, *pids, stdout=subprocess.PIPE)
    cable.stdout.readline()
    for host in lan.hosts[:2]:
        host.sh(f"ip link del eth0; ip link set slow name eth0; ip addr add {host.address}/24 dev eth0")
        host.sh("ip link set eth0 txqueuelen 10000 up")
    return lan


def shape(lan, bits):
    """Limit what each host sends a second."""
    for host in lan.hosts[:2]:
        host.sh(f"tc qdisc replace dev eth0 root tbf rate {bits:.0f}bit burst 128kb latency 50ms")


def step_seconds(ranks, workload, steps, warm_up, **order):
    result = ranks.run(workload, steps=warm_up + steps, all_ranks=True, **order)[0]
    return result["batch"] / speed(result, warm_up)


def overlap(targets, stack, args):
    lan = stack.enter_context(Lan())
    hetero, plain = across(stack, lan, "hetero", 29500), across(stack, lan, "ddp", 29600)
    with ExitStack() as briefly:
        backward = median(
            together(briefly, "hetero", CORES[:1]).run("deep MLP", steps=12, times_backward=True)[0]["backwards"]
        )
    slow = DEEP_MLP_BITS * ON_THE_WIRE / backward
    print(f"Backward takes {backward * 1e3:.0f} ms, and so does the sum at {slow / 1e6:.0f} Mbit/s.")

    def case(name, ranks, bits):
        shape(lan, bits)
        return {name: step_seconds(ranks, "deep MLP", 10, 3)}

    contestants = {"hetero": hetero, "ddp": plain}
    cases = [partial(case, name, ranks, slow) for name, ranks in contestants.items()]
    cases += [partial(case, f"{name}, fast link", ranks, 50e9) for name, ranks in contestants.items()]
    rounds = interleaved(cases, args.rounds, "seconds a step")
    hidden = {name: [1 - (e[name] - e[f"{name}, fast link"]) / backward for e in rounds] for name in contestants}
    targets.check("A sum as long as backward: hidden", hidden["hetero"], ".0%", 0.8)
    print(f"ddp hides {spread(hidden['ddp'], '.0%')}.")
    print(f"hetero is {spread(ratios(rounds, 'ddp', 'hetero'), '.2f')} times ddp.")


def weights(targets, stack, args):
    lan = stack.enter_context(Lan())
    hetero = across(stack, lan, "hetero", 29500)
    shape(lan, 1e9)

    def case(name, overlaps):
        order = {"hetero": {"sharding": "optimizer"}, "overlaps_weights": overlaps}
        return {name: step_seconds(hetero, "deep MLP", 6, 9, **order)}

    rounds = interleaved([partial(case, "overlapped", True), partial(case, "awaited", False)], args.rounds, "seconds")
    targets.check("New weights during forward: times without", ratios(rounds, "awaited", "overlapped"), ".2f", 1)


def compression(targets, stack, args):
    lan = stack.enter_context(Lan())
    hetero, plain = across(stack, lan, "hetero", 29500), across(stack, lan, "ddp", 29600)
    shape(lan, 100e6)

    def case(name, ranks, steps, **order):
        return {name: step_seconds(ranks, "digits MLP", steps, 2, **order)}

    cases = [partial(case, "ddp", plain, 2), partial(case, "bf16", hetero, 3, hetero={"compression": "bf16"})]
    cases.append(partial(case, "powersgd", hetero, 10, hetero={"compression": "powersgd"}))
    rounds = interleaved(cases, max(args.rounds // 2, 1), "seconds a step")
    for name, target in zip(COMPRESSIONS, (1.8, 5), strict=True):
        targets.check(f"100 Mbit/s, {name}: times ddp", ratios(rounds, "ddp", name), ".2f", target)


def relay(targets, stack, args):
    """Firewalls on the second network admit only the coordinator's port, at which a stranger also holds connections."""
    contestants, lans = {}, {name: stack.enter_context(Lan()) for name in ("direct", "relayed")}
    lans["relayed"].hosts[0].admit_only(29500)
    lans["relayed"].hosts[1].admit_only()
    for name, lan in lans.items():
        contestants[name] = across(stack, lan, "hetero", 29500)
        shape(lan, 1e9)

    def case(name, workload):
        return {name: step_seconds(contestants[name], workload, 15, 3)}

    def with_idle_callers(workload):
        with lans["relayed"].hosts[3].python("-c", IDLE_CALLERS) as stranger:
            stranger.wait_for("holding")
            return {"with idle callers": case("relayed", workload)["relayed"]}

    for workload in ("deep MLP", "small conv net"):
        cases = [*(partial(case, name, workload) for name in lans), partial(with_idle_callers, workload)]
        rounds = interleaved(cases, args.rounds, "seconds a step")
        targets.check(f"{workload}, relayed: times direct", ratios(rounds, "direct", "relayed"), ".2f", 0.9)
        targets.check(f"{workload}, with idle callers", ratios(rounds, "relayed", "with idle callers"), ".2f", 0.95)


def accuracy(targets, stack, args):
    """On one machine, since the link's speed has no bearing on it."""
    hetero = together(stack, "hetero", CORES)

    def case(name, seeds):
        order = {"hetero": {"compression": name, "shares": [5, 3]}, "seed": next(seeds)}
        return {name or "exact": 100 * hetero.run("digits MLP", steps=160, **order)[0]["accuracy"]}

    seeds = range(max(args.rounds // 2, 1))
    rounds = interleaved([partial(case, name, iter(seeds)) for name in (None, *COMPRESSIONS)], len(seeds), "accuracy")
    print(f"Without compression: {fmean(each['exact'] for each in rounds):.2f}%.")
    for name in COMPRESSIONS:
        targets.check(f"{name}: points of accuracy lost", (e["exact"] - e[name] for e in rounds), ".2f", most=0.5)


def main():
    parts = {each.__name__: each for each in (overlap, weights, compression, relay, accuracy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=7, help="The longer cases run half as many.")
    args = parser.parse_args()
    if not can_make_namespaces():
        sys.exit("This benchmark needs iproute2 and the right to make network and mount namespaces.")
    with Targets() as targets:
        for name in args.only:
            with ExitStack() as stack:
                parts[name](targets, stack, args)


if __name__ == "__main__":
    main()
