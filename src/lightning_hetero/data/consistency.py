"""Checking that an index names the same sample on every rank, by reading and comparing a few samples."""

import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import Subset

from lightning_hetero.comm.channel import Channel
from lightning_hetero.data import sampler_state, sketches
from lightning_hetero.data.loaders import length_of, samplers_of
from lightning_hetero.data.peek import nested_datasets, peek_dataset
from lightning_hetero.data.sketches import Sketch
from lightning_hetero.devices.rng import PrivateRandomness

_MAX_SAMPLES, _MIN_SAMPLES, _READ_SECONDS = 12, 2, 0.25
_ELEMENTS = 2048
_REPEATS = 8  # A leaf that varies over this many reads of one sample is taken for a random augmentation.
_SAMPLED_INDICES = 64
_SURE_OVERLAP = 8  # Two random splits that are expected to share this many indices are not disjoint by chance.
_FAILURE, _MESSAGE = " could not be read", " the message of the error"


def sync_subsets(dataset: Any, channel: Channel) -> int:
    """Give each nested ``Subset`` rank 0's indices, so that ``random_split`` agrees, and return their checksum.

    All ranks call this together, and it blocks until they have exchanged the indices.
    """
    subsets = [each for each in nested_datasets(dataset) if isinstance(each, Subset)]
    everyone = channel.exchange("checking a loader", list(map(_summarize_subset, subsets)))
    # Datasets that are built differently, or are shards, are left for `compare_samples` to judge.
    for subset, theirs in (
        zip(subsets, zip(*everyone, strict=True), strict=True) if _have_same_lengths(everyone) else ()
    ):
        if any(each != theirs[0] for each in theirs):
            first = channel.broadcast("checking a loader", subset.indices)
            if not any(channel.exchange("checking a loader", _is_other_shard(subset, first))):
                subset.indices = first
    return zlib.crc32(repr(list(map(_summarize_subset, subsets))).encode())


def compare_samples(loader: Any, channel: Channel, name: str) -> str | None:
    """Raise if a map-style loader's samples differ between the ranks. If none can be read, return the error's name.

    All ranks call this together, and it blocks until each has read its samples.
    """

    def read(indices: Sequence[Any], seconds: float = math.inf) -> list[Sketch]:
        return peek_dataset(loader, partial(_read_sketches, indices, loader.batch_sampler is not None, seconds))

    indices: Sequence[Any] = channel.broadcast("checking a loader", _spread_indices(length_of(loader.dataset) or 0))
    everyone = channel.exchange("checking a loader", read(indices, _READ_SECONDS))
    if all(_FAILURE in each for own in everyone for each in own):
        # The dataset may be indexed by keys that only its sampler knows.
        indices = channel.broadcast("checking a loader", _first_sampler_keys(loader))
        everyone = channel.exchange("checking a loader", read(indices, _READ_SECONDS))
    everyone = [each[: min(map(len, everyone))] for each in everyone]
    first = everyone[0]
    mismatches = [(rank, *each) for rank, theirs in enumerate(everyone) for each in sketches.differences(first, theirs)]
    mismatches = [each for each in mismatches if each[2] != _MESSAGE]
    while mismatches:
        number = mismatches[0][1]
        own = sketches.differences([everyone[channel.rank][number]] * _REPEATS, read([indices[number]] * _REPEATS))
        noisy = set().union(*channel.exchange("checking a loader", {path for _, path in own}))
        mismatches = [each for each in mismatches if each[2] not in noisy]
        for rank, _, path in (each for each in mismatches if each[1] == number):
            channel.blame(
                rank, _mismatch_error(name, indices[number], path, rank, first[number], everyone[rank][number])
            )
            return compare_samples(loader, channel, name)
    return first[0][_FAILURE] if first and all(_FAILURE in each for each in first) else None


def check_files(loader: Any) -> None:
    """Raise if a map-style loader's files are not on this machine, so that it is not sent a fit's state in vain."""
    indices = _spread_indices(length_of(loader.dataset) or 0)[:_MIN_SAMPLES]
    read = peek_dataset(loader, partial(_read_sketches, indices, loader.batch_sampler is not None, math.inf))
    if read and all(each.get(_FAILURE) == FileNotFoundError.__name__ for each in read):
        raise FileNotFoundError(f"{read[0][_MESSAGE]}. Copy the data there, or download it in prepare_data.")


def _summarize_subset(subset: Subset[Any]) -> tuple[int, list[int]]:
    return len(subset), [*map(int, subset.indices[:: 1 + len(subset) // _SAMPLED_INDICES])]


def _have_same_lengths(everyone: list[list[tuple[int, list[int]]]]) -> bool:
    return len({tuple(length for length, _ in each) for each in everyone}) == 1


def _is_other_shard(subset: Subset[Any], first: Sequence[int]) -> bool:
    """Return whether ``subset`` is disjoint from rank 0's on purpose: it is sorted, or too large for chance."""
    own = [*map(int, subset.indices)]
    by_chance = len(own) ** 2 / max(length_of(subset.dataset) or 1, 1)
    return set(own).isdisjoint(map(int, first)) and (
        by_chance >= _SURE_OVERLAP or (len(own) > 2 and own == sorted(own))
    )


def _spread_indices(length: int) -> list[int]:
    """Return indices from all over a dataset, ordered so that any first few are far apart."""
    golden = (5**0.5 - 1) / 2
    wanted = [0, length - 1, *(int(number * golden % 1 * length) for number in range(1, _MAX_SAMPLES - 1))]
    return list(dict.fromkeys(wanted)) if length else []


def _first_sampler_keys(loader: Any) -> list[Any]:
    involved = sampler, _ = samplers_of(loader)
    if any(isinstance(each, Iterator) for each in involved):
        return []
    state = sampler_state.capture(involved)
    with PrivateRandomness(0).in_use():
        first = list(islice(sampler, 1))
    sampler_state.restore(involved, state)
    return first if loader.batch_sampler is None else [key for batch in first for key in batch][:_MAX_SAMPLES]


def _read_sketches(indices: Sequence[Any], is_batched: bool, seconds: float, dataset: Any) -> list[Sketch]:
    sketches: list[Sketch] = []
    deadline = time.monotonic() + seconds
    for index in indices:
        if len(sketches) >= _MIN_SAMPLES and time.monotonic() > deadline:
            break
        sketches.append(_read_sketch(dataset, index, getattr(dataset, "__getitems__", None) if is_batched else None))
    return sketches


def _read_sketch(dataset: Any, index: Any, read_several: Callable[[list[Any]], Any] | None) -> Sketch:
    """Read and sketch a sample under the same random state on every rank, so that most augmentations match."""
    try:
        with PrivateRandomness(0).in_use():
            sample = read_several([index]) if read_several else dataset[index]
    except Exception as error:
        return {_FAILURE: type(error).__name__, _MESSAGE: str(error)}
    is_single = read_several and isinstance(sample, list) and len(sample) == 1
    return sketches.sketch(sample[0] if is_single else sample, _ELEMENTS)


def _mismatch_error(name: str, index: Any, path: str, rank: int, first: Sketch, other: Sketch) -> ValueError:
    what = f"dataset[{index!r}]{path} is {sketches.describe(first.get(path, ...))} on rank 0"
    what += f" but {sketches.describe(other.get(path, ...))} on rank {rank}"
    if _FAILURE in first or _FAILURE in other:
        failed, fine, error = (0, rank, first) if _FAILURE in first else (rank, 0, other)
        what = (
            f"dataset[{index!r}] raises {error[_FAILURE]} on rank {failed}, and not on rank {fine} ({error[_MESSAGE]})"
        )
    return ValueError(
        f"The ranks' {name} loaders hold different data: {what}. The likely causes are files that are listed in "
        "another order (sort them), data that is drawn at random without seed_everything, and another copy of the data "
        "or the script. If each rank holds its own data on purpose, pass Trainer(use_distributed_sampler=False)."
    )
