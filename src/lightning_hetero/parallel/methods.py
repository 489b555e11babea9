"""The `ReplicaSync` for each value of the strategy's ``compression``."""

from lightning_hetero.parallel.allreduce import AllReduce, Bf16AllReduce
from lightning_hetero.parallel.powersgd import PowerSgd
from lightning_hetero.parallel.protocol import ReplicaSync

SYNC_METHODS: dict[str | None, type[ReplicaSync]] = {None: AllReduce, "bf16": Bf16AllReduce, "powersgd": PowerSgd}
