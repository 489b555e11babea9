"""Making sure that an index names the same sample on every rank. Nothing here takes longer on a longer dataset."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from torch.utils.data import Dataset, Subset

from lightning_hetero.comm.channel import Channel
from lightning_hetero.data import contents, samplers
from lightning_hetero.data.contents import Sketch
from lightning_hetero.data.loaders import length_of, samplers_of
from lightning_hetero.devices.rng import PrivateRandomness

_SAMPLES, _FEWEST, _SECONDS = 12, 2, 0.25
_ELEMENTS = 2048
_REPEATS = 8  # Readings that must agree, before a difference is not taken for a random augmentation.
_SAMPLED_INDICES = 64
_FAILURE = " could not be read"


def share_subsets(dataset: Any, channel: Channel) -> None:
    """Take rank 0's ``random_split``, wherever it sits. Called on all ranks."""
    subsets = [each for each in _nested(dataset) if isinstance(each, Subset)]
    own = [(len(each), [*map(int, each.indices[:: 1 + len(each) // _SAMPLED_INDICES])]) for each in subsets]
    everyone = channel.exchange("checking a loader", own)
    if len(set(map(len, everyone))) > 1:
        return  # The datasets are built differently. Their samples will show whether that matters.
    for subset, theirs in zip(subsets, zip(*everyone, strict=True), strict=True):
        if any(each != theirs[0] for each in theirs):
            subset.indices = channel.broadcast("checking a loader", subset.indices)


def compare_samples(loader: Any, channel: Channel, name: str) -> str | None:
    """Refuse a map-style loader whose samples differ between the ranks. Called on all of them.

    Returns why no sample could be read, if none could.
    """
    with restoring_attributes(loader):
        indices: Sequence[Any] = channel.broadcast("checking a loader", _spread(length_of(loader.dataset) or 0))
        everyone = channel.exchange("checking a loader", _read_some(loader, indices))
        if all(_FAILURE in each for own in everyone for each in own):
            # Its sampler has keys of its own.
            indices = channel.broadcast("checking a loader", _first_keys(loader))
            everyone = channel.exchange("checking a loader", _read_some(loader, indices))
        everyone = [each[: min(map(len, everyone))] for each in everyone]
        first = everyone[0]
        odd = [(rank, *each) for rank, theirs in enumerate(everyone) for each in contents.differences(first, theirs)]
        # The first difference may be noise, and so may hide the others.
        for number in dict.fromkeys(number for _, number, _ in odd):
            readings = [_read(loader, indices[number]) for _ in range(_REPEATS)]
            own = contents.differences([everyone[channel.rank][number]] * _REPEATS, readings)
            noisy = set().union(*channel.exchange("checking a loader", {place for _, place in own}))
            odd = [each for each in odd if each[2] not in noisy]
            for rank, _, place in (each for each in odd if each[1] == number):
                raise _differing(name, indices[number], place, rank, first[number], everyone[rank][number])
            if not odd:
                break
    return first[0][_FAILURE] if first and all(_FAILURE in each for each in first) else None


@contextmanager
def restoring_attributes(loader: Any) -> Iterator[None]:
    """Around reading a loader's dataset in this process. Its workers must not inherit a file that this opens."""
    holders = [vars(each) for each in _nested(loader.dataset)] if loader.num_workers else []
    holders += [value for each in holders for value in each.values() if isinstance(value, dict) and not value]
    saved = [(each, dict(each)) for each in holders]
    try:
        yield
    finally:
        for holder, before in saved:
            for key in holder.keys() - before.keys():
                del holder[key]
            holder.update(before)


def _nested(dataset: Any) -> list[Any]:
    """The dataset and those that it wraps or joins."""

    def is_dataset(value: Any) -> bool:
        is_foreign = type(value).__module__.partition(".")[0] in ("torch", "pandas", "collections", "anndata", "scipy")
        is_indexed = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__") and not is_foreign
        return hasattr(value, "__dict__") and (isinstance(value, Dataset) or is_indexed)

    found = {id(dataset): dataset} if is_dataset(dataset) else {}
    waiting = list(found.values())
    for holder in waiting:
        for value in vars(holder).values():
            items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            # A list of samples is passed over at its first, however long it is.
            if any(isinstance(each, Dataset) or each is value for each in islice(items, 1)):
                new = [each for each in items if is_dataset(each) and id(each) not in found]
                found |= {id(each): each for each in new}
                waiting += new
    return list(found.values())


def _spread(length: int) -> list[int]:
    """Indices from all over a dataset, of which any first few are far apart."""
    golden = (5**0.5 - 1) / 2
    wanted = [0, length - 1, *(int(number * golden % 1 * length) for number in range(1, _SAMPLES - 1))]
    return list(dict.fromkeys(wanted)) if length else []


def _first_keys(loader: Any) -> list[Any]:
    involved = sampler, _ = samplers_of(loader)
    if any(isinstance(each, Iterator) for each in involved):
        return []
    state = samplers.capture(involved)
    with PrivateRandomness(0).in_use():
        first = list(islice(sampler, 1))
    samplers.restore(involved, state)
    return first if loader.batch_sampler is None else [key for batch in first for key in batch][:_SAMPLES]


def _read_some(loader: Any, indices: Sequence[Any]) -> list[Sketch]:
    sketches: list[Sketch] = []
    deadline = time.monotonic() + _SECONDS
    for index in indices:
        if len(sketches) >= _FEWEST and time.monotonic() > deadline:
            break
        sketches.append(_read(loader, index))
    return sketches


def _read(loader: Any, index: Any) -> Sketch:
    """Under one random state on every rank, so that most augmentations come out alike."""
    dataset = loader.dataset
    read_several = getattr(dataset, "__getitems__", None) if loader.batch_sampler is not None else None
    try:
        with PrivateRandomness(0).in_use():
            sample = read_several([index]) if read_several else dataset[index]
    except Exception as error:
        return {_FAILURE: type(error).__name__}
    is_single = read_several and isinstance(sample, list) and len(sample) == 1
    return contents.sketch(sample[0] if is_single else sample, _ELEMENTS)


def _differing(name: str, index: Any, place: str, rank: int, first: Sketch, other: Sketch) -> ValueError:
    what = f"dataset[{index!r}]{place} is {contents.describe(first.get(place, ...))} on rank 0"
    what += f" but {contents.describe(other.get(place, ...))} on rank {rank}"
    if _FAILURE in first or _FAILURE in other:
        failed, fine, error = (0, rank, first[_FAILURE]) if _FAILURE in first else (rank, 0, other[_FAILURE])
        what = f"dataset[{index!r}] raises {error} on rank {failed}, and not on rank {fine}"
    return ValueError(
        f"The ranks' {name} loaders hold different data: {what}. The likely causes are files that are listed in "
        "another order (sort them), data that is drawn at random without seed_everything, and another copy of the data "
        "or the script. If each rank holds its own data on purpose, pass Trainer(use_distributed_sampler=False)."
    )
