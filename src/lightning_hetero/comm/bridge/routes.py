"""The ways in which this rank's node reaches the other nodes, which the launcher finds and the bridge uses.

torch makes a group without any argument of ours, so they travel in an environment variable.
"""

import json
import os
from typing import NamedTuple

_VARIABLE = "HETERO_ROUTES"


class Routes(NamedTuple):
    node: str
    direct: dict[str, str]
    """The address of each other node that this one can connect to."""
    relay: tuple[str, int, str]
    """The address and the port at which this node reaches the coordinator, and the key that signs requests."""

    def variables(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self)}

    @classmethod
    def current(cls) -> "Routes | None":
        """Return this process's routes. It has none on one node, or if the bridge is used without the strategy."""
        return cls(*json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None
