"""Lets a command use parts of `lightning_hetero` without the seconds that it takes to import Lightning."""

import sys
from importlib.util import find_spec, module_from_spec


def skip_package_init() -> None:
    """Let submodules be imported without the package's own ``__init__``. No Trainer can run in this process then."""
    if "lightning_hetero" not in sys.modules:
        spec = find_spec("lightning_hetero")
        assert spec is not None
        sys.modules["lightning_hetero"] = module_from_spec(spec)
