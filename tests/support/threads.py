"""Ranks as threads of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from lightning_hetero.comm import loopback


@contextmanager
def loopbacks(size, meddle=lambda values: values, seconds=30):
    """Each rank's sockets. ``meddle`` sees each round's values before the ranks do."""
    values, seen = [None] * size, []
    barrier = threading.Barrier(size, lambda: seen.append(meddle(list(values))), timeout=30)

    def join(rank):
        def swap(value):
            values[rank] = value
            barrier.wait()
            return seen[-1]

        return loopback.connect(rank, swap, timedelta(seconds=seconds))

    with ThreadPoolExecutor(size) as threads:
        ranks = list(threads.map(join, range(size)))
    with ExitStack() as stack:
        for rank in filter(None, ranks):
            stack.callback(rank.close)
        yield ranks
