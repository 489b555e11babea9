"""Everything that relies on Lightning's private names, for both `lightning` and `pytorch_lightning`."""

from lightning_hetero.compat.hooks import *  # noqa: F403
from lightning_hetero.compat.logs import *  # noqa: F403
from lightning_hetero.compat.setup import *  # noqa: F403
from lightning_hetero.compat.state import *  # noqa: F403
from lightning_hetero.compat.travel import *  # noqa: F403
