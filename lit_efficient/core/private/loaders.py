"""The iterators and workers of torch's ``DataLoader``."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from lit_efficient.core.attach import Attachments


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


def take_indices(iterator: Any) -> Iterator[Any]:
    """The keys of the batches that a loader's iterator has not asked for yet. It will not ask for them."""
    indices, iterator._sampler_iter = iterator._sampler_iter, iter(())
    return indices


def fetcher(iterator: Any) -> Callable[[Any], Any]:
    """Turns the keys of a batch into the collated batch, for an iterator without workers."""
    return iterator._dataset_fetcher.fetch


def base_seed(iterator: Any) -> int:
    return iterator._base_seed


def stop_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


def hide_worker() -> None:
    """Make ``get_worker_info`` answer in this worker as it does in the main process."""
    torch.utils.data._utils.worker._worker_info = None


def pinned(batch: Any) -> Any:
    return torch.utils.data._utils.pin_memory.pin_memory(batch)
