"""Preparing the user's loaders: choosing their global batch size, and checking that they match on all ranks."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_hetero.comm.channel import Channel
from lightning_hetero.data import consistency
from lightning_hetero.data.loaders import (
    BatchStream,
    FixedLength,
    LoaderKind,
    LoaderSpec,
    as_stream_of_batches,
    global_loader,
    kind_of,
    length_of,
    samplers_of,
    spec_of,
    why_unsliced,
    with_spec,
)

_TYPICAL_BATCH_PER_RANK = 32


class GlobalBatch:
    """The global batch size of each training loader.

    For the first loader it is the requested size, or the one that a checkpoint recorded, or the loader's batch size
    times the world size. The other loaders' batch sizes are scaled by the same factor.
    """

    def __init__(self, requested: int | None, world_size: int) -> None:
        self.requested = requested
        self.size: int | None = None
        self.loader_batch_size: int | None = None
        self._factor = Fraction(world_size)
        self._checkpoint_size: int | None = None
        self._next_is_first = True

    def keep(self, size: int, loader_batch_size: int, reloading: bool) -> None:
        """Adopt a checkpoint's global batch size, or only its factor if ``reloading`` loaders may vary the size."""
        self._factor = Fraction(size, loader_batch_size)
        self._checkpoint_size = None if reloading else size

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def new_loaders(self) -> None:
        self._next_is_first = True

    def for_loader(self, batch_size: int) -> int:
        """Return the next loader's global batch size. The first call after `new_loaders` may set the factor."""
        if self._next_is_first and (fixed := self.requested or self._checkpoint_size):
            self._factor = Fraction(fixed, batch_size)
        total = batch_size * self._factor
        if total.denominator != 1:
            raise ValueError(
                f"The global batch is {self._factor} times the first training loader's batch size, which makes "
                f"{float(total):g} samples for a loader with batch_size={batch_size}. Choose a "
                "global_batch_size that is a multiple of the first loader's batch size."
            )
        if self._next_is_first:
            self.size, self.loader_batch_size, self._next_is_first = int(total), batch_size, False
        return int(total)


class _LoaderSummary(NamedTuple):
    kind: str
    batch_size: int
    samples: int | None
    steps: int | None
    drop_last: bool | None
    stream_workers: int | None


_REMEDIES = {
    "kind": "Give every rank the same kind of loader.",
    "batch_size": "Give every rank the same batch_size, and set the split with HeteroStrategy(shares=...).",
    "samples": "Give every rank the whole dataset. If each holds its own shard on purpose, pass "
    "Trainer(use_distributed_sampler=False), or HeteroStrategy(stream='sharded') for an IterableDataset.",
    "steps": "Give every rank the same sampler, or pass Trainer(use_distributed_sampler=False).",
    "drop_last": "Give every rank the same drop_last.",
    "stream_workers": "Workers decide a stream's order, so give every rank the same num_workers.",
}
_FIELD_LABELS = {"samples": "dataset length", "steps": "sampler length", "stream_workers": "num_workers"}


class LoaderAdapter:
    """Replaces the user's loaders with ones that yield global batches, and checks that they match on all ranks.

    Args:
        default_loader_batches: The default global batch is this number times the loader's batch size.
        say: Shows a message to the user, once.
    """

    def __init__(
        self,
        channel: Channel,
        global_batch: GlobalBatch,
        default_loader_batches: int,
        stream: str,
        use_distributed_sampler: bool,
        say: Callable[[str], None],
    ) -> None:
        self.fixed_ranks_reason: str | None = None
        """The reason, if any, why the loaders prepared so far cannot continue with other ranks."""
        self.subsets: list[int] = []
        self._batch_ranks = default_loader_batches
        self._channel, self._global_batch, self._say = channel, global_batch, say
        self._stream, self._use_distributed_sampler = stream, use_distributed_sampler

    def prepare(self, loader: Any, stage: str, shuffle_seed: int) -> Any:
        """Return the loader that Lightning uses in place of ``loader``, whose length is the number of steps.

        All ranks call this together. It blocks until they have compared their loaders, and raises if those differ.
        """
        # Lightning writes prepared loaders back into a CombinedLoader, which may be passed again.
        loader = spec_of(loader).original
        loader = as_stream_of_batches(loader) if self._use_distributed_sampler else loader
        if reason := why_unsliced(loader, self._use_distributed_sampler):
            self.fixed_ranks_reason = f"each rank reads its own data ({reason})"
            return self._prepare_unsliced(loader, stage, reason)
        spec = self._make_spec(loader, stage)
        if spec.kind is LoaderKind.SHARDED:
            self.fixed_ranks_reason = "each rank reads its own data (stream='sharded')"
        prepared = global_loader(spec, shuffle_seed, keep_last=stage == "predict")
        sharded, shared = spec.kind is LoaderKind.SHARDED, spec.kind is LoaderKind.SHARED
        self._compare(
            stage,
            _LoaderSummary(
                spec.kind.value,
                spec.batch_size,
                None if sharded else length_of(loader.dataset),
                None if spec.kind is LoaderKind.BATCH_SAMPLER else length_of(prepared),
                loader.drop_last,
                loader.num_workers if shared else None,
            ),
        )
        if not sharded:
            self._compare_datasets(loader, stage)
        return prepared

    def _make_spec(self, loader: Any, stage: str) -> LoaderSpec:
        kind = kind_of(loader, self._stream)
        if loader.batch_sampler is None:
            self._refuse_global_batch_size(stage, "the loader has batch_size=None, and makes its own batches")
            total = self._global_batch.for_loader(1) if stage == "train" else self._batch_ranks
            return LoaderSpec(loader, kind, 1, total, is_unbatched=True)
        if kind is not LoaderKind.BATCH_SAMPLER:
            if isinstance(loader.dataset, BatchStream):
                self._refuse_global_batch_size(stage, "the loader joins other loaders' batches")
            size = loader.batch_sampler.batch_size
            total = self._global_batch.for_loader(size) if stage == "train" else size * self._batch_ranks
            return LoaderSpec(loader, kind, size, total, is_unbatched=isinstance(loader.dataset, BatchStream))
        self._refuse_global_batch_size(stage, "each batch from a batch_sampler is one global batch")
        samples, steps = length_of(loader.dataset), length_of(loader.batch_sampler)
        typical = round(samples / steps) if samples and steps else _TYPICAL_BATCH_PER_RANK * self._batch_ranks
        if self._channel.size > 1:
            self._say(
                f"each batch from {type(loader.batch_sampler).__name__} is one global batch, divided between the ranks."
            )
        total, steps = self._channel.broadcast("checking a loader", (max(typical, 2 * self._batch_ranks), steps))
        return LoaderSpec(loader, kind, total=total, steps=steps)

    def _prepare_unsliced(self, loader: Any, stage: str, reason: str) -> Any:
        self._refuse_global_batch_size(stage, f"the loader is not split ({reason})")
        length = length_of(loader)
        summaries = self._compare(
            stage, _LoaderSummary(LoaderKind.UNSLICED.value, 0, None, length, None, None), "steps"
        )
        if self._channel.size > 1:
            self._say(
                f"balancing is off, because {reason}. Each rank reads the loader as it is, and counts by "
                "the real size of its batch."
            )
        samplers = samplers_of(loader) if isinstance(loader, DataLoader) else ()
        divides = any(isinstance(each, DistributedSampler) and each.num_replicas == len(summaries) for each in samplers)
        if all(self._channel.exchange("checking a loader", divides)):
            self._compare_datasets(loader, stage)
        lengths = [summary.steps for summary in summaries]
        if len(set(lengths)) == 1:
            return loader
        longest = None if None in lengths else max(length or 0 for length in lengths)
        return with_spec(FixedLength(loader, longest), LoaderSpec(loader, LoaderKind.UNSLICED))

    def _refuse_global_batch_size(self, stage: str, because: str) -> None:
        if stage == "train" and self._global_batch.requested is not None:
            raise ValueError(f"global_batch_size cannot be applied, because {because}. Leave it unset.")

    def _compare(self, stage: str, summary: _LoaderSummary, *may_differ: str) -> list[_LoaderSummary]:
        summaries = self._channel.exchange("checking a loader", summary)
        for field, remedy in _REMEDIES.items():
            values = [getattr(summary, field) for summary in summaries]
            differing = [rank for rank, value in enumerate(values) if value != values[0]]
            if differing and field not in may_differ:
                error = ValueError(
                    f"The ranks' {stage} loaders differ in {_FIELD_LABELS.get(field, field)}: rank 0 has {values[0]} "
                    f"and rank {differing[0]} has {values[differing[0]]}. {remedy}"
                )
                self._channel.blame(differing[0], error)
                return self._compare(stage, summary, *may_differ)
        return summaries

    def _compare_datasets(self, loader: Any, stage: str) -> None:
        checksum = consistency.sync_subsets(loader.dataset, self._channel)
        self.subsets += [checksum] * (stage == "train")
        if isinstance(loader.dataset, IterableDataset):
            return
        if self._channel.size == 1 and self._channel.optional_ranks:
            consistency.check_files(loader)
        elif self._channel.size > 1 and (error := consistency.compare_samples(loader, self._channel, stage)):
            self._say(f"the ranks' {stage} data is not compared, since reading it outside the loader raises {error}.")
