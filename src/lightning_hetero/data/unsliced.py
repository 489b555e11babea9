"""The feed for loaders that each rank reads as they are, so that batches may differ in size and in number."""

import copy
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from typing_extensions import override

from lightning_hetero.comm.channel import Channel
from lightning_hetero.data.batches import leading_size
from lightning_hetero.data.feed import Feed
from lightning_hetero.data.fetched import FetchedBatch
from lightning_hetero.data.samples import IndexedSamples, LoadedBatch
from lightning_hetero.data.sketches import digest
from lightning_hetero.data.splitter import Portion
from lightning_hetero.devices.rng import PrivateRandomness, derive_seed, seed_host


class UnslicedFeed(Feed):
    @override
    def _fetch(self, seed: int) -> Iterator[FetchedBatch]:
        loader = self.source.original
        # Lightning restores a stateful loader itself.
        while self.cursor.skipping and hasattr(loader, "load_state_dict"):
            yield FetchedBatch(0, sizes=())
        plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
        indexed = plain and loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)
        stream = self._fetch_indexed(seed) if indexed else self._fetch_opaque(seed)
        yield from in_lockstep(self._warn_if_duplicated(stream), self.cursor.channel)

    def _fetch_indexed(self, seed: int) -> Iterator[FetchedBatch]:
        """Prefetch a map-style loader's batches, counting samples by their indices, which is right for any batch."""
        loader = self.source.original
        own_seed = derive_seed(seed, self._rank)
        # A user's sampler may shuffle and then shard, which needs the same draw on every rank.
        is_default = type(loader.batch_sampler) is BatchSampler and type(loader.batch_sampler.sampler) is RandomSampler
        randomness = PrivateRandomness(own_seed if is_default else seed)

        def jobs() -> Iterator[tuple[FetchedBatch, IndexedSamples, list[range], int]]:
            with randomness.in_use():
                batches = iter(loader.batch_sampler)
                first = list(islice(batches, 1))
            for number, indices in enumerate(map(list, chain(first, batches))):
                samples = IndexedSamples(self._current_loader, indices)
                wanted = [rows for (rows,) in self.cursor.wanted([Portion((range(len(indices)),))])]
                yield FetchedBatch(len(indices), samples), samples, wanted, derive_seed(own_seed, number)

        return self._prefetch(jobs, own_seed)

    def _fetch_opaque(self, seed: int) -> Iterator[FetchedBatch]:
        # The loader may shuffle and then shard, which needs the same draw on every rank.
        seed_host(seed)
        for batch in self.source.original:
            size = 0 if batch is None else leading_size(batch)
            if size is None and self.cursor.channel.size > 1:
                warnings.warn(
                    f"hetero: the size of a {type(batch).__name__} batch cannot be told, so every rank's counts "
                    "alike. If they differ, return {'loss': loss, 'loss_weight': size} from training_step.",
                    stacklevel=1,
                )
            size = 1 if size is None else size
            yield FetchedBatch(size, ready={range(size): LoadedBatch(batch, size)})

    def _warn_if_duplicated(self, stream: Iterator[FetchedBatch]) -> Iterator[FetchedBatch]:
        """Yield from ``stream``, and warn if all ranks start on the same batch. The first item waits for all ranks."""
        first = next(stream, None)
        digests = self.cursor.channel.exchange("starting a pass over the data", first and digest(_any_batch(first)))
        if first is None:
            return
        if len(digests) > 1 and len(set(digests)) == 1 and self._rank == 0:
            warnings.warn(
                "hetero: every rank read the same first batch from a loader that is not split, so samples "
                "may count once for each rank. Give each rank its own part of the data.",
                stacklevel=1,
            )
        yield first
        yield from stream


def in_lockstep(stream: Iterator[FetchedBatch], channel: Channel) -> Iterator[FetchedBatch]:
    """Yield until ``stream`` has ended on every rank. A rank that has run out gets a borrowed batch.

    All ranks iterate this together, and each item blocks until they have exchanged their batch sizes.
    """
    spare: list[Any] = []
    while True:
        fetched = next(stream, None)
        counts = channel.exchange("reading a batch", fetched and _count_samples(fetched))
        if all(count is None for count in counts):
            return
        sizes = tuple(count or 0 for count in counts)
        if not any(sizes):
            continue
        if not all(sizes) and not spare:
            lender = min((size, rank) for rank, size in enumerate(sizes) if size)[1]
            spare.append(copy.deepcopy(channel.broadcast("lending a batch", fetched and _any_batch(fetched), lender)))
        if fetched is None or not sizes[channel.rank]:
            # The batch is copied, since hooks may change a batch in place.
            fetched = FetchedBatch(0, ready={range(0): LoadedBatch(copy.deepcopy(spare[0]), 0)})
        fetched.sizes = sizes
        yield fetched


def _count_samples(fetched: FetchedBatch) -> int:
    whole = fetched.ready.get(range(fetched.size))
    return whole.kept if whole else sum(each.kept for each in fetched.ready.values()) if fetched.ready else fetched.size


def _any_batch(fetched: FetchedBatch) -> Any:
    return (next(iter(fetched.ready.values()), None) or fetched.take(range(fetched.size))).batch
