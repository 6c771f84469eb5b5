"""This module reads batches from a loader without using them up, or moving its shuffling on."""

import copy
import random
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, DistributedSampler, IterableDataset, Subset

from lit_efficient.compat import private
from lit_efficient.core import tree
from lit_efficient.core.generators import generator_states, generators_restored, remember_generators
from lit_efficient.core.saved_state import Contents, SavedState

_CPU = torch.device("cpu")
_OF_A_SOURCE = ("get_nowait", "recv")
_SEED_OFFSET = 0x9E3779B9


class Peek:
    """A peek reads a loader's first batches unnoticed: through a copy of its sampler, or by giving samples back."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        # Workers iterate over their own copies of a stream, so those need nothing given back.
        self._stream = _Stream(loader.dataset) if self.is_stream and not loader.num_workers else None

    def stand_in(self, batch_size: int | None = None) -> DataLoader[Any]:
        """Return a loader that can be iterated without effect on the real one."""
        loader, dataset = self.loader, self.loader.dataset
        sources = {name: getattr(loader, name) for name in ("sampler", "batch_sampler", "generator")}
        changes = copy.deepcopy(sources, {id(dataset): dataset})
        changes |= {"num_workers": min(loader.num_workers, 1), "persistent_workers": False, "pin_memory": False}
        if loader.num_workers:
            changes["prefetch_factor"] = 1
        return resized(_with(loader, changes | {"dataset": self._stream or dataset}), batch_size)

    def first_batch(self, batch_size: int | None = None) -> Any:
        """Return the first batch, at ``batch_size`` if that is given, or ``None`` if the loader is empty."""
        # A dataset may count its reads, or pop its rows from a list.
        saved = SavedState(Contents(nn.Module()), [] if self.is_stream else _datasets_of(self.loader), _CPU)
        try:
            return next(iter(self.stand_in(batch_size)), None)
        finally:
            saved.restore()

    def has_samples(self, count: int) -> bool:
        """Whether a stream is long enough for a batch of ``count``; true where that cannot be seen."""
        if self._stream is not None:
            self._stream.take(count)
        return self._stream is None or len(self._stream.taken) >= count

    def samples_in_stream(self) -> int | None:
        """Return the number of samples in the stream, or ``None`` if peeking has not reached its end."""
        return len(self._stream.taken) if self._stream is not None and self._stream.has_ended else None

    def give_back(self, loader: DataLoader[Any]) -> None:
        """Make the next pass of ``loader``, over the same dataset, start with what was read from its stream."""
        if self._stream is not None and self._stream.rest is not None:
            self._stream.lend_to(loader)


class _Stream(IterableDataset[Any]):
    """This wraps an ``IterableDataset``, keeps the samples that peeking takes, and yields them first in training."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._borrower: DataLoader[Any] | None = None
        self.taken: list[Any] = []
        self.rest: Iterator[Any] | None = None
        self.has_ended = self._has_drawn = False
        self._generators: Callable[[], None] | None = None

    def lend_to(self, loader: DataLoader[Any]) -> None:
        self._start_again_if_random()
        self._borrower, vars(loader)["dataset"] = loader, self

    def take(self, samples: int) -> None:
        if len(self.taken) < samples and not self.has_ended:
            with self._own_generators():
                self.rest = iter(self._dataset) if self.rest is None else self.rest
                # Copies, since a stream may yield one buffer again and again.
                self.taken += map(tree.fresh, islice(self.rest, samples - len(self.taken)))
            self.has_ended = len(self.taken) < samples

    def _start_again_if_random(self) -> None:
        """Samples that took random numbers should take the run's own, so they are dropped if the stream restarts."""
        if not self._has_drawn or not self.taken or self.rest is None:
            return
        self._generators = None
        with self._own_generators():
            again = iter(self._dataset)
            first = [] if again is self.rest else list(islice(again, 1))
        if first and _look_equal(first[0], self.taken[0]):
            self.rest, self.taken = _anew(self._dataset, self.rest, again), []
        else:
            self.rest = chain(first, self.rest, again)

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Peek with separately seeded generators. With the run's own put back, later samples would repeat these."""
        with generators_restored(_CPU):
            if self._generators is None:
                seed = (torch.initial_seed() + _SEED_OFFSET) % 2**32
                for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                    set_seed(seed)
            else:
                self._generators()
            before = generator_states()
            yield
            self._has_drawn |= generator_states() != before
            self._generators = remember_generators(_CPU)

    def __iter__(self) -> Iterator[Any]:
        if self._borrower is None or self.rest is None:
            return self._peek()
        vars(self._borrower)["dataset"] = self._dataset
        rest, taken = self.rest, self.taken
        self._borrower, self.rest, self.taken, self.has_ended = None, None, [], False
        return chain(taken, rest)

    def _peek(self) -> Iterator[Any]:
        for position in count():
            self.take(position + 1)
            if position == len(self.taken):
                return
            yield tree.fresh(self.taken[position])  # collating or the step may change it in place

    def __len__(self) -> int:
        return len(self._dataset)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_dataset"), name)


def _anew(dataset: Any, *earlier: Iterator[Any]) -> Iterator[Any]:
    """Iterate anew, and keep the ``earlier`` iterators alive, as freeing one would close a source that they share."""
    yield from dataset


def _look_equal(one: Any, other: Any) -> bool:
    ours, theirs = tree.leaves(one), tree.leaves(other)
    try:
        return ours.keys() == theirs.keys() and all(np.array_equal(ours[path], theirs[path]) for path in ours)
    except (TypeError, RuntimeError):
        return False


def is_used_up_by_reading(loader: DataLoader[Any]) -> bool:
    """Whether its dataset takes from a queue or a connection where that cannot be given back."""
    if isinstance(loader.dataset, IterableDataset) and not loader.num_workers:
        return False
    held = (value for dataset in _datasets_of(loader) for value in vars(dataset).values())
    return any(hasattr(type(value), name) for value in held for name in _OF_A_SOURCE)


def _datasets_of(loader: DataLoader[Any]) -> list[Any]:
    datasets: list[Any] = [loader.dataset]
    for dataset in datasets:
        datasets += [dataset.dataset] if isinstance(dataset, Subset) else []
        datasets += dataset.datasets if isinstance(dataset, ConcatDataset | ChainDataset) else []
    return [dataset for dataset in datasets if hasattr(dataset, "__dict__")]


def batch_size_of(loader: Any) -> int | None:
    """The size of a loader's batches, if it has one that ``resized`` can change."""
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(loader, DataLoader) and isinstance(size, int) else None


def sample_count(loader: DataLoader[Any]) -> int | None:
    """The samples in one pass, if the loader knows."""
    source = (
        loader.dataset
        if isinstance(loader.dataset, IterableDataset)
        else getattr(loader.batch_sampler, "sampler", loader.dataset)
    )
    return len(source) if isinstance(source, Sized) else None


def is_distributed(loader: DataLoader[Any]) -> bool:
    """Whether the loader already yields one rank's share."""
    return isinstance(getattr(loader.batch_sampler, "sampler", None), DistributedSampler)


def resized(loader: DataLoader[Any], batch_size: int | None) -> DataLoader[Any]:
    """Return a loader of the same class and settings, with batches of another size."""
    if batch_size is None:
        return loader
    batch_sampler: Any = copy.copy(loader.batch_sampler)
    batch_sampler.batch_size = batch_size
    return _with(loader, {"batch_sampler": batch_sampler, "batch_size": loader.batch_size and batch_size})


def _with(loader: DataLoader[Any], changes: dict[str, Any]) -> DataLoader[Any]:
    # A subclass's constructor is unknown, and a built DataLoader refuses new samplers through setattr.
    changed = copy.copy(loader)
    vars(changed).update(changes)
    private.forget_workers(changed)
    return changed
