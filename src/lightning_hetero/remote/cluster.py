"""The public handle of a Ray cluster."""

from lightning_hetero.launchers.ray.config import RayConfig
from lightning_hetero.remote.driver import session


class RayCluster(RayConfig):
    """A Ray cluster to train on. Nothing is contacted until a Trainer runs."""

    def close(self) -> None:
        """Release the workers without waiting for this process to end. A later run starts new ones."""
        session.close(only=self)
