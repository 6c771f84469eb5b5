"""This module reads batches of any size from a ``DataLoader``, for the trials of ``BatchScaling``.

It reads through copies of the loader's samplers, and puts the dataset's attributes and the random generators back. So
training still starts at the first row, in the order that it would have had.
"""

import copy
from collections.abc import Sized
from typing import Any

import torch
from torch import nn
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, DistributedSampler, IterableDataset, Subset

from lit_efficient.compat import private
from lit_efficient.core.saved_state import Contents, SavedState
from lit_efficient.core.tables import Tables
from lit_efficient.techniques.data.batches import same_batch


def stand_in(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader that can be iterated without moving the real one's shuffling on."""
    sources = {name: getattr(loader, name) for name in ("sampler", "batch_sampler", "generator")}
    changes = copy.deepcopy(sources, {id(loader.dataset): loader.dataset})
    changes |= {"num_workers": min(loader.num_workers, 1), "persistent_workers": False, "pin_memory": False}
    return _with(loader, changes | ({"prefetch_factor": 1} if loader.num_workers else {}))


def saved_state(loader: DataLoader[Any], device: torch.device) -> SavedState:
    """A dataset may count its reads, or pop its rows from a list."""
    return SavedState(Contents(nn.Module()), _datasets_of(loader), device)


def first_batch(loader: DataLoader[Any], batch_size: int) -> Any:
    """``None`` if the loader has no batch of that size."""
    saved = saved_state(loader, torch.device("cpu"))
    try:
        return next(iter(resized(stand_in(loader), batch_size)), None)
    finally:
        saved.restore()


def is_stream(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def is_used_up_by_reading(loader: DataLoader[Any]) -> bool:
    """Whether its dataset takes from a queue, a connection or an iterator. Workers have copies of an iterator."""
    methods = ("get_nowait", "recv", *["__next__"] * (is_stream(loader) and not loader.num_workers))
    datasets = _datasets_of(loader)
    held = [*Tables(datasets).others, *(value for dataset in datasets for value in vars(dataset).values())]
    return any(hasattr(type(each), name) for each in held for name in methods)


def starts_again(loader: DataLoader[Any]) -> bool:
    """False for a stream that goes on where it stopped, by a means that ``is_used_up_by_reading`` does not see."""
    return not is_stream(loader) or loader.num_workers > 0 or same_batch(first_batch(loader, 1), first_batch(loader, 1))


def batch_size_of(loader: Any) -> int | None:
    """The size of a loader's batches, if it has one that ``resized`` can change."""
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(loader, DataLoader) and isinstance(size, int) else None


def samples_of_a_rank(loader: DataLoader[Any], ranks: int) -> int | None:
    """The samples in one pass, if the loader knows. Lightning has yet to add its distributed sampler."""
    source = loader.dataset if is_stream(loader) else getattr(loader.batch_sampler, "sampler", loader.dataset)
    if not isinstance(source, Sized):
        return None
    return len(source) // (1 if is_stream(loader) or isinstance(source, DistributedSampler) else ranks)


def resized(loader: DataLoader[Any], batch_size: int) -> DataLoader[Any]:
    """A loader of the same class and settings, with batches of another size."""
    batch_sampler: Any = copy.copy(loader.batch_sampler)
    batch_sampler.batch_size = batch_size
    return _with(loader, {"batch_sampler": batch_sampler, "batch_size": loader.batch_size and batch_size})


def _with(loader: DataLoader[Any], changes: dict[str, Any]) -> DataLoader[Any]:
    # A subclass's constructor is unknown, and a built DataLoader refuses new samplers through setattr.
    changed = copy.copy(loader)
    vars(changed).update(changes)
    private.forget_workers(changed)
    return changed


def _datasets_of(loader: DataLoader[Any]) -> list[Any]:
    datasets: list[Any] = [loader.dataset]
    for dataset in datasets:
        datasets += [dataset.dataset] if isinstance(dataset, Subset) else []
        datasets += dataset.datasets if isinstance(dataset, ConcatDataset | ChainDataset) else []
    return [dataset for dataset in datasets if hasattr(dataset, "__dict__")]
