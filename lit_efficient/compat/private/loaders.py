"""The iterators and workers of torch's ``DataLoader``."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from lit_efficient.compat.attach import Attachments


def forget_workers(loader: DataLoader[Any]) -> None:
    """Part a copied loader from the persistent workers of its original."""
    loader._iterator = None
    vars(loader).pop("_get_iterator", None)


def makes_usual_iterators(loader: DataLoader[Any]) -> bool:
    return type(loader)._get_iterator is DataLoader._get_iterator


def new_iterator(loader: DataLoader[Any]) -> Any:
    """What ``DataLoader.__iter__`` starts, past any subclass's own ``__iter__``."""
    return DataLoader._get_iterator(loader)


def replace_iterators(loader: DataLoader[Any], attachments: Attachments, make: Callable[[], Any]) -> None:
    """Have ``DataLoader.__iter__`` call ``make``. With persistent workers, later passes reset what it made."""
    attachments.callback(setattr, loader, "_iterator", None)
    attachments.set(loader, "_get_iterator", make)


class Restartable:
    """An iterator that a loader with persistent workers can keep."""

    def restart(self) -> None:
        raise NotImplementedError

    def _reset(self, loader: DataLoader[Any]) -> None:
        self.restart()


def restart_iterator(iterator: Any, loader: DataLoader[Any]) -> None:
    iterator._reset(loader)


def index_sampler(loader: DataLoader[Any]) -> Any:
    """What gives the indices of each batch."""
    return loader._index_sampler


def swap_indices(iterator: Any, indices: Iterable[Any] = ()) -> Iterator[Any]:
    """Have a loader's iterator go on with ``indices``, and return those that it has not asked for yet."""
    rest, iterator._sampler_iter = iterator._sampler_iter, iter(indices)
    return rest


@contextmanager
def no_new_indices(iterator: Any) -> Iterator[None]:
    """Each batch that is taken in the block leaves one fewer in flight for the rest of the pass."""
    rest = swap_indices(iterator)
    try:
        yield
    finally:
        swap_indices(iterator, rest)


def batches_in_flight(iterator: Any) -> int:
    return iterator._num_workers and iterator._num_workers * iterator._prefetch_factor


def fetcher(loader: DataLoader[Any]) -> Callable[[Any], Any]:
    """Turns the indices of a batch into the collated batch."""
    from torch.utils.data._utils.fetch import _MapDatasetFetcher

    return _MapDatasetFetcher(loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last).fetch


def stop_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


def set_worker_info(**fields: Any) -> None:
    """Change what ``get_worker_info`` answers in this worker."""
    for name, value in fields.items():
        object.__setattr__(get_worker_info(), name, value)
