"""This program prints what `hetero join` offers to a run:  python -m hetero_cli.node_offer [DEVICES]

It is a process of its own, so that the command does not keep torch and a GPU's context in memory.
"""

import json
import socket
import sys

from hetero_cli.without_torch import skip_package_init


def main() -> None:
    skip_package_init()
    from lightning_hetero.control.shared_nodes import NodeOffer
    from lightning_hetero.devices import choice, threads

    try:
        devices = choice.parse(sys.argv[1]) if sys.argv[1:] else choice.usable()[:-1] or choice.usable()
    except ValueError as error:
        sys.exit(f"Error: {error}")
    budgets = threads.budgets([each.type for each in devices], threads.usable_cores())
    print(json.dumps(NodeOffer(socket.gethostname(), list(map(str, devices)), list(map(threads.variables, budgets)))))


if __name__ == "__main__":
    main()
