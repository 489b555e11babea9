"""The speed of this checkout over that of another commit, on two equal ranks.

The default is the last commit that did not trace the loss, so that the figure is what checking a step costs.
Needs Linux, two cores, git, and an otherwise idle machine.
"""

import argparse
import subprocess
import tempfile
from functools import partial

from harness import HERE, Contestant, Targets, interleaved, ratios, speed, two_cores, worker

STEPS = {"conv net": 40, "tiny MLP": 600}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="2b9f8f7")
    parser.add_argument("--rounds", type=int, default=15)
    args, cores = parser.parse_args(), two_cores()
    with Targets() as targets:
        folder = targets.enter_context(tempfile.TemporaryDirectory())
        archive = subprocess.run(
            ["git", "archive", args.against, "src"], cwd=HERE.parent, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

        def ranks(root):
            return Contestant(
                targets, 2, lambda address: [["env", f"PYTHONPATH={root}/src", *worker(address, "hetero", cores)]]
            )

        def case(name, contestant, workload):
            result = contestant.run(workload, STEPS[workload], hetero={"shares": [1, 1]})[0]
            return {name: speed(result, STEPS[workload] // 10)}

        contestants = {"now": ranks(HERE.parent), "before": ranks(folder)}
        for workload in STEPS:
            cases = [partial(case, *each, workload) for each in contestants.items()]
            rounds = interleaved(cases, args.rounds, workload)
            targets.check(f"{workload}: times {args.against}", ratios(rounds, "now", "before"), ".3f", 0.98)


if __name__ == "__main__":
    main()
