"""Speed on two cores of one machine, against the limit and against other ways to use them.

Needs Linux, two cores and an otherwise idle machine. docs/performance.md explains the method.
"""

import argparse
import signal
import sys
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from statistics import median

import psutil
from harness import (
    HERE,
    Contestant,
    Targets,
    apart,
    hogs,
    interleaved,
    keep_moving,
    ratios,
    speed,
    spread,
    together,
    two_cores,
)

from lightning_hetero.fabric.losses import EQUAL_STEPS

MODELS = ("conv net", "transformer")
SWEEP = (72, 76, 80, 84)  # The fast core's percentage.
WARM_UP = 12  # Steps. The balancer starts each round from an equal split.
CORES = two_cores()


def timing(name, ranks, workload, steps, warm_up=3, **order):
    return lambda: {name: speed(ranks.run(workload, steps=warm_up + steps, **order)[0], warm_up)}


def use_of_cores(results, warm_up):
    """The ranks' processor seconds in each second."""
    return sum((e["busy"][-1] - e["busy"][warm_up - 1]) / (e["ends"][-1] - e["ends"][warm_up - 1]) for e in results)


def balanced(hetero, workload, steps, **order):
    def case():
        results = hetero.run(workload, steps=WARM_UP + steps, **order)
        return {"hetero": speed(results[0], WARM_UP), "cores": use_of_cores(results, WARM_UP)}

    return case


def limit(alone, workload, seconds):
    def case():
        results = alone.run(workload, steps=400, seconds=seconds, samples=6400)
        fast, slow = (speed(each, 2) for each in results)
        return {"fast core alone": fast, "limit": fast + slow, "cores alone": use_of_cores(results, 2)}

    return case


def against_the_limit(targets, what, rounds, least):
    targets.check(f"{what}: of the limit", ratios(rounds, "hetero", "limit"), ".0%", least)
    print(f"It gets {spread(ratios(rounds, 'cores', 'cores alone'), '.0%')} of the processor time that the limit gets.")


@contextmanager
def running(ranks):
    """Ray's processes are stopped between their turns, since they use the cores even when idle."""

    def send(number):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)

    processes = [root := psutil.Process(ranks.processes[0].pid), *root.children(recursive=True)]
    send(signal.SIGCONT)
    try:
        yield partial(send, signal.SIGCONT)
    finally:
        send(signal.SIGSTOP)


def ray_train(stack):
    offline = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    ranks = Contestant(stack, 2, lambda address: [[*offline, sys.executable, HERE / "ray_train.py", address, *CORES]])
    with running(ranks) as resume:
        stack.callback(resume)
    return ranks


def show(rounds, cases):
    print("\n| case | samples/s | of the limit |")
    for case in cases:
        print(f"| {case} | {median(e[case] for e in rounds):.4g} | {spread(ratios(rounds, case, 'limit'), '.0%')} |")


def unequal(targets, stack, args):
    hetero, alone = together(stack, "hetero", CORES), apart(stack, CORES)
    hogs(stack, CORES[1])
    for model in MODELS:
        rounds = interleaved([balanced(hetero, model, 36), limit(alone, model, 6)], args.rounds, model)
        against_the_limit(targets, f"One slow core, {model}", rounds, 0.95)


def fabric(targets, stack, args):
    hetero, plain = (together(stack, f"Fabric {name}", CORES) for name in ("hetero", "ddp"))
    alone = apart(stack, CORES)
    hogs(stack, CORES[1])
    for model in MODELS:
        cases = [timing("hetero", hetero, model, 36, EQUAL_STEPS + WARM_UP), timing("ddp", plain, model, 8)]
        rounds = interleaved([*cases, limit(alone, model, 6)], args.rounds, f"Fabric, {model}")
        show(rounds, ["ddp", "fast core alone", "hetero"])
        targets.check(f"Fabric, {model}: times the fast core", ratios(rounds, "hetero", "fast core alone"), ".2f", 1)


def others(targets, stack, args):
    hetero, alone = together(stack, "hetero", CORES), apart(stack, CORES)
    plain, tuned, on_ray = together(stack, "ddp", CORES), together(stack, "tuned ddp", CORES), ray_train(stack)
    hogs(stack, CORES[1])
    shown = {}
    for model in MODELS:

        def ray_case(model=model):
            with running(on_ray):
                return timing("Ray Train", on_ray, model, 12)()

        cases = [timing("hetero", hetero, model, 40, WARM_UP), limit(alone, model, 4), ray_case]
        cases += [timing("ddp", plain, model, 12), timing("ddp, our allocator", tuned, model, 12)]
        cases += [timing(f"{n}%", hetero, model, 20, hetero={"shares": [n, 100 - n]}) for n in SWEEP]
        rounds = interleaved(cases, args.rounds // 2, model)
        best = max(SWEEP, key=lambda n: median(ratios(rounds, f"{n}%", "limit")))
        print(f"The best pinned split gives the fast core {best}%.")
        rounds = [each | {"best pinned split": each[f"{best}%"]} for each in rounds]
        names = ["Ray Train", "ddp", "ddp, our allocator", "fast core alone", "best pinned split", "hetero"]
        show(rounds, names)
        shown[model] = {name: ratios(rounds, name, "limit") for name in names}
        targets.check(f"One slow core, {model}: times ddp", ratios(rounds, "hetero", "ddp"), ".2f", 1.6)
    if args.plot:
        from plot import draw

        draw(shown, args.plot)


def changing(targets, stack, args):
    hetero, alone = together(stack, "hetero", CORES), apart(stack, CORES)
    keep_moving(stack, hogs(stack, CORES[1]), CORES)
    cases = [balanced(hetero, "conv net", 105), limit(alone, "conv net", 10)]
    against_the_limit(targets, "The slow core changes every 5 s", interleaved(cases, args.rounds, "changing"), 0.88)


def equal(targets, stack, args):
    hetero, plain, tuned = (together(stack, strategy, CORES) for strategy in ("hetero", "ddp", "tuned ddp"))
    for model, steps, target in [("conv net", 30, 1.0), ("transformer", 20, 1.0), ("tiny MLP", 500, 1.3)]:
        contestants = {"hetero": hetero, "ddp": plain, "tuned": tuned}
        rounds = interleaved(
            [timing(*each, model, steps, 6, all_ranks=True) for each in contestants.items()], args.rounds, model
        )
        targets.check(f"Equal cores, {model}: times ddp", ratios(rounds, "hetero", "ddp"), ".2f", target)
        print(f"Times ddp with our allocator setting: {spread(ratios(rounds, 'hetero', 'tuned'), '.2f')}")


def tensors(targets, stack, args):
    contestants = {name: together(stack, name, CORES) for name in ("hetero", "ddp")}
    cases = [timing(*each, "5,000 tensors", 24, 6, all_ranks=True) for each in contestants.items()]
    rounds = interleaved(cases, args.rounds, "5,000 tensors")
    targets.check("Equal cores, 5,000 tensors: times ddp", ratios(rounds, "hetero", "ddp"), ".2f", 1.0)


def validation(targets, stack, args):
    hetero, alone = together(stack, "hetero", CORES), apart(stack, CORES)
    hogs(stack, CORES[1])

    def both_alone():
        results = alone.run("conv net", steps=(120, 40), stage="validate")
        return {"limit": sum(speed(each, 2) for each in results), "cores alone": use_of_cores(results, 2)}

    rounds = interleaved([balanced(hetero, "conv net", 60, stage="validate"), both_alone], args.rounds, "validation")
    against_the_limit(targets, "Validation with one slow core", rounds, 0.9)


def accuracy(targets, stack, args):
    contestants = {name: together(stack, name, CORES) for name in ("hetero", "ddp")}
    contestants["fast core alone"] = together(stack, "hetero", CORES[:1])
    hogs(stack, CORES[1])

    def case(name, seeds):
        order = {"batch": 128 if name == "fast core alone" else 64, "goal": 0.97, "seed": next(seeds)}
        return {name: contestants[name].run("digits conv net", steps=1000, **order)[0]["seconds"]}

    cases = [partial(case, name, iter(range(args.rounds))) for name in contestants]
    rounds = interleaved(cases, args.rounds, "seconds to 97%")
    for name in contestants:
        print(f"| {name} | {spread((each[name] for each in rounds), '.1f')} s |")
    targets.check("Times as fast as the fast core alone", ratios(rounds, "fast core alone", "hetero"), ".2f", 1.1)


def pretrained(targets, stack, args):
    hetero, plain, alone = together(stack, "hetero", CORES), together(stack, "ddp", CORES), apart(stack, CORES)
    fast = together(stack, "hetero", CORES[:1])
    hogs(stack, CORES[1])
    model = "distilgpt2"
    cases = [timing("hetero", hetero, model, 4, WARM_UP), timing("ddp", plain, model, 2, 2), limit(alone, model, 20)]
    # A step's flat cost is large here, so one core is faster on the global batch than on its half of it.
    cases += [timing("fast core, global batch", fast, model, 3, 2, batch=16)]
    cases += [timing("hetero, sharded", hetero, model, 4, WARM_UP, hetero={"sharding": "optimizer"})]
    rounds = interleaved(cases, max(args.rounds // 2, 1), model)
    show(rounds, ["ddp", "fast core alone", "fast core, global batch", "hetero", "hetero, sharded"])
    for name in ("hetero", "hetero, sharded"):
        gains = ratios(rounds, name, "fast core, global batch")
        targets.check(f"{name}: times the fast core on the global batch", gains, ".2f", 1.1)


def main():
    parts = {
        each.__name__: each
        for each in (unequal, fabric, others, changing, equal, tensors, validation, accuracy, pretrained)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=7, help="The longer cases run half as many.")
    parser.add_argument("--plot", help="Where to draw the comparison with other ways, as SVG or PNG.")
    args = parser.parse_args()
    with Targets() as targets:
        for name in args.only:
            with ExitStack() as stack:
                parts[name](targets, stack, args)


if __name__ == "__main__":
    main()
