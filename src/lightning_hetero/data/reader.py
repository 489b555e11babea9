"""Reading an IterableDataset at a batch size that changes, inside a loader's workers.

torch gives a stream's workers no way to learn a new batch size. So the loader is handed a map-style
dataset whose "indices" are requests, and each worker answers them from its own copy of the stream.
Workers take turns, and one that has run dry is passed over, which is the order that torch itself gives.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import Dataset, get_worker_info

from lightning_hetero.balance.plan import apportion
from lightning_hetero.data.batches import digest, surviving
from lightning_hetero.data.piece import own_part
from lightning_hetero.devices.rng import PrivateRandomness, derive_seed


class Request(NamedTuple):
    turn: int
    """Which pass over the stream this belongs to. A new one starts the stream again."""
    seed: int
    sizes: tuple[int, ...]


class Reply(NamedTuple):
    batch: Any
    kept: int
    sizes: tuple[int, ...]
    """Empty once this worker's stream has ended."""
    digest: int = 0
    samples: list[Any] | None = None


class Reader(Dataset[Reply]):
    """A loader's stream and collate function, as a dataset that answers requests.

    Args:
        shared: Whether the stream holds every rank's samples, or only this rank's.
        keep_samples: Whether replies carry the whole global batch, so that it can be split again.
    """

    def __init__(self, loader: Any, rank: int, minimum: int, *, shared: bool, keep_samples: bool) -> None:
        self._stream, self._collate, self._drop_last = loader.dataset, loader.collate_fn, loader.drop_last
        self._init_worker: Callable[[int], None] | None = loader.worker_init_fn
        self._rank, self._minimum, self._shared, self._keep_samples = rank, minimum, shared, keep_samples
        self._turn: int | None = None
        self._samples: Iterator[Any] = iter(())
        self._randomness = PrivateRandomness(0)

    def init_worker(self, worker: int) -> None:
        # Streams and their `worker_init_fn` expect to find the stream here.
        object.__setattr__(get_worker_info(), "dataset", self._stream)
        if self._init_worker is not None:
            self._init_worker(worker)

    def __getitems__(self, request: Request) -> Reply:
        wanted = sum(request.sizes) if self._shared else request.sizes[self._rank]
        samples = self._read(request, wanted)
        if not samples or (self._drop_last and len(samples) < wanted):
            return Reply(None, 0, ())
        if not self._shared:
            batch = self._collate(samples)
            return Reply(batch, surviving(batch, len(samples)), request.sizes)
        sizes = request.sizes if len(samples) == wanted else apportion(len(samples), request.sizes, self._minimum)
        return self.cut(samples, sizes)

    def cut(self, samples: list[Any], sizes: tuple[int, ...]) -> Reply:
        checksum = digest(samples[0]) ^ digest(samples[-1]) << 1
        own = own_part(samples, sizes, self._rank, self._minimum)
        batch = self._collate(own)
        if not (kept := surviving(batch, len(own))):
            batch = self._collate(samples)
        return Reply(batch, kept if sizes[self._rank] else 0, sizes, checksum, samples if self._keep_samples else None)

    def _read(self, request: Request, wanted: int) -> list[Any]:
        if request.turn != self._turn:
            self._turn, self._samples = request.turn, _lazily(self._stream)
            # A stream that shuffles with the global generators must shuffle alike on every rank.
            worker = get_worker_info()
            self._randomness = PrivateRandomness(derive_seed(request.seed, worker.id if worker else 0))
        with self._randomness.in_use():
            return list(islice(self._samples, wanted))


def _lazily(stream: Any) -> Iterator[Any]:
    yield from stream


def unchanged(reply: Reply) -> Reply:
    return reply
