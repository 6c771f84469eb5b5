"""Starts torch's own workers for a loader, with other settings than the loader has."""

import copy
import gc
import os
import stat
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lit_efficient.compat import private

_OWN_FILES = Path("/proc/self/fd")


class Workers(NamedTuple):
    num_workers: int
    prefetch_factor: int

    def __str__(self) -> str:
        return f"{self.num_workers} worker{'s' * (self.num_workers != 1)}, {self.prefetch_factor} ahead each"


def start_iterator(loader: DataLoader[Any], indices: Iterable[Any] | None = None, **changes: Any) -> Any:
    """An iterator over a copy of the loader with ``changes``, and with ``indices`` in place of its sampler's."""
    changed = copy.copy(loader)
    vars(changed).update(changes)
    if indices is not None:
        vars(changed)["sampler" if changed.batch_sampler is None else "batch_sampler"] = indices
    collects = gc.isenabled()
    changed.worker_init_fn = partial(_initialize, changed.worker_init_fn, collects, not loader.num_workers)
    gc.disable()
    try:
        with warnings.catch_warnings():
            if "num_workers" in changes:  # more than the CPUs only if they wait for storage, or the user asked
                warnings.filterwarnings("ignore", "This DataLoader will create")
            return private.new_iterator(changed)
    finally:
        if collects:
            gc.enable()


def _initialize(initialize: Callable[[int], None] | None, collects: bool, reopens: bool, worker: int) -> None:
    # In mid-training the main process's garbage holds CUDA tensors and events, and to free one ends a forked process.
    gc.freeze()
    if collects:
        gc.enable()
    if reopens and _OWN_FILES.is_dir():
        _reopen_files()
    if initialize is not None:
        initialize(worker)


def _reopen_files() -> None:
    """Forks share the position in an open file, so one's `seek` would make another read the wrong sample."""
    for link in list(_OWN_FILES.iterdir()):
        with suppress(OSError):
            descriptor, mode = int(link.name), link.lstat().st_mode  # the link's mode says how the file was opened
            if descriptor > 2 and mode & stat.S_IRUSR and link.is_file():
                own = os.open(link, os.O_RDWR if mode & stat.S_IWUSR else os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)
