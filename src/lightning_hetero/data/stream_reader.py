"""Reading an IterableDataset at a batch size that changes, inside a loader's workers.

torch gives a stream's workers no way to learn a new batch size. So the loader is handed a map-style
dataset whose "indices" are requests, and each worker answers them from its own copy of the stream.
Workers take turns, and one whose stream has ended is skipped, which gives the same order as torch.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import Dataset, get_worker_info

from lightning_hetero.base.serialization import dumps
from lightning_hetero.data.samples import LoadedBatch, with_sample_count
from lightning_hetero.data.sketches import checksum, sketch
from lightning_hetero.devices.rng import PrivateRandomness, derive_seed


class ReadRequest(NamedTuple):
    pass_number: int
    """The number of the pass over the stream. A new number restarts the stream."""
    seed: int
    size: int
    wanted: list[range]
    """The rows to collate, if the stream still has ``size`` samples."""


class ReadResult(NamedTuple):
    size: int
    """The number of samples read, or 0 once this worker's stream has ended."""
    full: bool = False
    samples: Any = None
    """The uncollated samples, from which other batches can be made later. A loader worker pickles them."""
    batches: tuple[tuple[tuple[int, int, int], LoadedBatch], ...] = ()
    """Each batch, after the start, stop and step of its rows. Pinning memory would turn a range into a list."""
    digest: int = 0
    sketches: bytes = b""
    """The pickled sketches of the first and the last sample."""


class StreamReader(Dataset[ReadResult]):
    """A map-style dataset that answers each `ReadRequest` from a loader's stream and collate function."""

    def __init__(self, loader: Any) -> None:
        self._stream, self._collate, self._drop_last = loader.dataset, loader.collate_fn, loader.drop_last
        self._init_worker: Callable[[int], None] | None = loader.worker_init_fn
        self._pass_number: int | None = None
        self._samples: Iterator[Any] = iter(())
        self._randomness = PrivateRandomness(0)

    def init_worker(self, worker: int) -> None:
        # Streams and their `worker_init_fn` expect to find the stream here.
        object.__setattr__(get_worker_info(), "dataset", self._stream)
        if self._init_worker is not None:
            self._init_worker(worker)

    def __getitems__(self, request: ReadRequest) -> ReadResult:
        samples = self._read(request)
        size, full = len(samples), len(samples) == request.size
        if not samples or (self._drop_last and not full):
            return ReadResult(0)
        ends = [sketch(samples[0]), sketch(samples[-1])]
        # Without pickling, each tensor sent from a worker would take a file descriptor.
        kept = dumps(samples) if get_worker_info() else samples
        batches = []
        for rows in request.wanted if full else ():
            # A collate function may take fields out of its samples.
            own = [copy.copy(each) if isinstance(each := samples[row % size], dict | list) else each for row in rows]
            batches.append(((rows.start, rows.stop, rows.step), self.collate(own)))
        return ReadResult(size, full, kept, tuple(batches), checksum(ends[0]) ^ checksum(ends[1]) << 1, dumps(ends))

    def collate(self, samples: list[Any]) -> LoadedBatch:
        return with_sample_count(self._collate(samples), len(samples), self._collate)

    def _read(self, request: ReadRequest) -> list[Any]:
        if request.pass_number != self._pass_number:
            self._pass_number, self._samples = request.pass_number, chain(self._stream)
            # A stream that shuffles with the global generators must shuffle alike on every rank.
            worker = get_worker_info()
            self._randomness = PrivateRandomness(derive_seed(request.seed, worker.id if worker else 0))
        with self._randomness.in_use():
            return list(islice(self._samples, request.size))


def identity_collate(result: ReadResult) -> ReadResult:
    return result
