"""`hetero benchmark` measures which devices are worth using together."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from hetero_cli.output import as_json, emit, table
from hetero_cli.placement import Placement, global_batch_option, placement_options
from hetero_cli.trials import running

_BUILT_IN = str(Path(running.__file__).with_name("conv_net.py"))
_MIN_SPEEDUP = 1.05  # A smaller gain is within the noise of one short run.

Case = dict[str, Any]
Rank = dict[str, Any]


@click.command(context_settings={"allow_interspersed_args": False})
@placement_options
@global_batch_option
@click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=10, show_default=True, help="The least to train in each case."
)
@as_json
@click.argument("script", required=False, type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def benchmark(placement: Placement, seconds: float, json: bool, script: str | None, arguments: tuple[str, ...]) -> None:
    """Time each device alone, an equal split and a balanced one, and say which devices to use.

    It trains a small conv net, or the first fit of SCRIPT, with the same global batch in every case. The script's
    loggers and checkpoints are turned off, and it ends after that fit. Files that it overwrites, or writes during the
    fit, go to a scratch folder.
    """
    placement.prepare("benchmark", ["--seconds", f"{seconds:g}", *([script, *arguments] if script else [])])
    trials = _Trials(replace(placement, devices=placement.devices or "auto"), script or _BUILT_IN, arguments, seconds)
    try:
        cases = trials.run_all()
    except running.TrialError as failure:
        raise click.ClickException(f"Training failed. Its output ended as follows.\n\n{failure}") from None
    best = choose(cases)
    failures = "".join(f"Training failed with {each}. " for each in trials.failures)
    advice = failures + _advice(best, cases, trials.options_for(best))
    if json:
        emit({"global_batch_size": trials.global_batch_size, "cases": cases, "best": best, "advice": advice})
        return
    rows = [(each["name"], f"{each['samples_per_second']:,.1f}", _describe_ranks(each["ranks"])) for each in cases]
    emit(f"With a global batch of {trials.global_batch_size}:\n\n{table(rows, ['case', 'samples/s', 'ranks'])}")
    emit(f"\n{advice}")


class _Trials:
    def __init__(self, placement: Placement, script: str, arguments: Sequence[str], seconds: float) -> None:
        self.global_batch_size: int | None = None
        self._batch_size_option: int | None = placement.global_batch_size
        self.failures: list[str] = []
        self._placement, self._script, self._arguments, self._seconds = placement, script, arguments, seconds

    def run_all(self) -> list[Case]:
        """Time every case. With a coordinator, each machine times its own devices and shares the results at the end."""
        placement = self._placement
        first = self._run("an equal split", placement, is_equal=True)
        self.global_batch_size, ranks = first["global_batch_size"], first["ranks"]
        self._batch_size_option = None if first["is_fixed_by_loader"] else self.global_batch_size
        if len(ranks) == 1:
            return [_case("alone", first)]
        if placement.coordinator:
            lone = [Placement(device) for device in dict.fromkeys(first["devices_here"])]
            everyone = replace(placement, devices=",".join(first["devices_here"]))
        else:
            lone = [self._placement_of([rank]) for rank in {self._identity(rank): rank for rank in ranks}.values()]
            everyone = self._placement_of(ranks)
        alone = [case for each in lone if (case := self._try("alone", f"{each.devices} alone", each))]
        balanced = self._run("a balanced split", everyone, notes=alone if placement.coordinator else [])
        cases = [*(balanced["notes"] or alone), _case("equal split", first), _case("balanced", balanced)]
        # A slow rank can cost more than it adds, so ranks are left out one by one until throughput drops.
        while len(kept := cases[-1]["ranks"]) > 2 and not placement.coordinator:
            weakest = min(kept, key=lambda rank: rank["share"])
            fewer = self._placement_of([rank for rank in kept if rank is not weakest])
            if not (case := self._try("balanced", f"{len(kept) - 1} ranks", fewer)):
                break
            cases.append(case)
            if cases[-1]["samples_per_second"] * _MIN_SPEEDUP < cases[-2]["samples_per_second"]:
                break
        return cases

    def options_for(self, case: Case) -> list[str]:
        """Return the `hetero launch` options that repeat ``case``. With a coordinator, they omit --devices."""
        where = self._placement_of(case["ranks"])
        options = [f"--address {where.address} --hosts {','.join(where.hosts)}"] if where.hosts else []
        options += [] if where.coordinator else [f"--devices {where.devices}"]
        is_own = self._batch_size_option and self._script != _BUILT_IN
        return options + ([f"--global-batch-size {self._batch_size_option}"] if is_own else [])

    def _try(self, name: str, what: str, where: Placement) -> Case | None:
        """Time a case, or return ``None`` if it fails. Some devices may be unable to hold the global batch."""
        try:
            return _case(name, self._run(what, where))
        except running.TrialError as failure:
            self.failures.append(f"{what}{_on_hosts(where)}")
            click.echo(f"hetero: that failed. Its output ended as follows.\n\n{failure}\n", err=True)
            return None

    def _run(self, what: str, where: Placement, is_equal: bool = False, notes: Sequence[Case] = ()) -> dict[str, Any]:
        click.echo(f"hetero: timing {what}{_on_hosts(where)}.", err=True)
        timing = {"kind": "timing", "seconds": self._seconds, "is_equal": is_equal, "notes": notes}
        return running.run(
            replace(where, global_batch_size=self._batch_size_option), self._script, self._arguments, timing
        )

    def _placement_of(self, ranks: Sequence[Rank]) -> Placement:
        hosts = sorted({rank["host"] for rank in ranks}) if self._placement.address else None
        return replace(self._placement, devices=",".join(rank["device"] for rank in ranks), hosts=hosts)

    def _identity(self, rank: Rank) -> tuple[str, str]:
        """Return a key under which a device is timed once. It has no GPU index on Ray, which picks the GPU itself."""
        return rank["host"], rank["device"].partition(":")[0] if self._placement.address else rank["device"]


def choose(cases: Sequence[Case]) -> Case:
    """Return the case with the fewest ranks among those that are about as fast as the fastest."""
    usable = [each for each in cases if each["name"] != "equal split"]
    fastest = max(each["samples_per_second"] for each in usable)
    near = [each for each in usable if each["samples_per_second"] * _MIN_SPEEDUP >= fastest]
    return min(near, key=lambda each: (len(each["ranks"]), -each["samples_per_second"]))


def _on_hosts(where: Placement) -> str:
    return f" on {', '.join(where.hosts)}" if where.hosts else ""


def _case(name: str, result: dict[str, Any]) -> Case:
    ranks = [{key: rank[key] for key in ("host", "device", "share")} for rank in result["ranks"]]
    return {"name": name, "samples_per_second": result["samples_per_second"], "ranks": ranks}


def _describe_ranks(ranks: Sequence[Rank]) -> str:
    shares = [f" ({each['share']:.0%})" if len(ranks) > 1 else "" for each in ranks]
    return ", ".join(f"{each['device']} on {each['host']}{share}" for each, share in zip(ranks, shares, strict=True))


def _advice(best: Case, cases: Sequence[Case], options: Sequence[str]) -> str:
    names = " and ".join(f"{each['device']} on {each['host']}" for each in best["ranks"])
    advice = f"Use {names}{' alone' * (len(best['ranks']) == 1)}" + (f" ({' '.join(options)})." if options else ".")
    if len(cases) == 1:
        return f"{advice} There is no other device. For other machines, pass --address or --coordinator."

    def fastest(name: str) -> float:
        return float(max(each["samples_per_second"] for each in cases if each["name"] == name))

    if len(best["ranks"]) == 1:
        return f"{advice} Devices together reach {fastest('balanced') / best['samples_per_second']:.0%} of its speed."
    others = {"alone": "the best device alone", "equal split": "an equal split"}
    gains = (
        f"{best['samples_per_second'] / fastest(name):.2f} times as fast as {words}"
        for name, words in others.items()
        if any(each["name"] == name for each in cases)
    )
    return f"{advice} That is {', and '.join(gains)}."
