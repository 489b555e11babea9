import click

from hetero_cli.benchmark import benchmark
from hetero_cli.cluster import cluster
from hetero_cli.dashboard import dashboard
from hetero_cli.doctor import doctor
from hetero_cli.join import join
from hetero_cli.launch import launch
from hetero_cli.report import report
from hetero_cli.selftest import selftest
from hetero_cli.submit import submit


@click.group(commands=[benchmark, cluster, dashboard, doctor, join, launch, report, selftest, submit])
@click.version_option(package_name="lightning-hetero")
def main() -> None:
    """Train Lightning models on unequal devices."""


if __name__ == "__main__":
    main(prog_name="hetero")
