import click

from hetero_cli.launch import launch


@click.group()
@click.version_option(package_name="lightning-hetero")
def main() -> None:
    """Train Lightning models on unequal devices."""


main.add_command(launch)

if __name__ == "__main__":
    main(prog_name="hetero")
