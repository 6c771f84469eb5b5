"""Checks that a loader which has workers would give the same batches with more of them."""

import io
import pickle
import random
import sys
import zlib
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lit_efficient.compat import private
from lit_efficient.core import log
from lit_efficient.core.generators import generator_states
from lit_efficient.techniques.data.batches import same_batch
from lit_efficient.techniques.data.workers import start_iterator

_MOST_SAMPLES_A_BATCH = 8
_TIMEOUT = 60.0
_SMALL_ARRAY = 2**13
_CHANNELS = {"multiprocessing", "queue", "socket", "_socket"}
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_SHARES = "loading uses a queue, a socket or memory that other processes share"
_DRAWS = "loading draws random numbers, which depend on the number of workers"


class WorkerCheck:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._has_drawn = torch.zeros((), dtype=torch.bool).share_memory_()

    def settings(self) -> dict[str, Any]:
        """With these the loader's workers tell of any draw. A trial would miss one that only a rare class takes."""
        notice = _DrawNotice(self._loader, self._has_drawn)
        return {"worker_init_fn": notice.initialize, "collate_fn": notice.collate}

    def obstacle(self, num_workers: int) -> str | None:
        """Say why more workers would change the batches. Two trial workers load two batches in opposite orders."""
        if self._has_drawn:
            return _DRAWS
        loader = self._loader
        try:
            trial = _Trial(loader, num_workers)
            own = {"dataset": trial, "batch_sampler": None, "collate_fn": tuple, "worker_init_fn": None}
            quiet = {"generator": torch.Generator(), "pin_memory": False, "persistent_workers": False}
            iterator = start_iterator(loader, range(2), num_workers=2, timeout=_TIMEOUT, **own, **quiet)
            try:
                (first, obstacle), (last, other) = iterator
            finally:
                private.stop_workers(iterator)
        except Exception as error:
            return f"its loading could not be checked ({log.summary(error)})"
        differs = None if same_batch(first, last[::-1]) else "a sample depends on which worker loads it, or when"
        return obstacle or other or differs


class _DrawNotice:
    def __init__(self, loader: DataLoader[Any], has_drawn: Tensor) -> None:
        self._initialize, self._collate, self._has_drawn = loader.worker_init_fn, loader.collate_fn, has_drawn

    def initialize(self, worker: int) -> None:
        if self._initialize is not None:
            self._initialize(worker)
        self._generators = generator_states()

    def collate(self, samples: Any) -> Any:
        batch = self._collate(samples)
        if not self._has_drawn and generator_states() != self._generators:
            self._has_drawn.fill_(True)
        return batch


class _Refused(BaseException):
    """Not an ``Exception``, which a dataset that skips bad samples would swallow."""


class _Trial:
    """A dataset with one item for each trial worker: its batches, and why they cannot be relied on."""

    def __init__(self, loader: DataLoader[Any], num_workers: int) -> None:
        self._dataset, self._collate, self._initialize = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self._fetch = private.fetcher(loader)
        self._places = (0, loader.num_workers), (num_workers - 1, num_workers)
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        pool: Any = getattr(sampler, "indices", range(len(loader.dataset)))  # type: ignore[arg-type]
        size = min(getattr(loader.batch_sampler, "batch_size", 1), _MOST_SAMPLES_A_BATCH)
        spread = [pool[len(pool) * step // (2 * size)] for step in range(2 * size)]
        self._requests = spread if loader.batch_sampler is None else [spread[::2], spread[1::2]]

    def __getitem__(self, turn: int) -> tuple[list[Any], str | None]:
        worker, num_workers = self._places[turn]
        private.set_worker_info(id=worker, num_workers=num_workers, dataset=self._dataset)
        try:
            self._checksum()  # fails on an open file or database, before anything is read from it
            if self._initialize is not None:
                _isolated(self._initialize, worker)
            generators, checksum = generator_states(), self._checksum()
            batches = [_isolated(self._fetch, indices) for indices in self._requests[:: -1 if turn else 1]]
            if generator_states() != generators:
                return [], _DRAWS
            if self._checksum() != checksum:
                return [], "loading changes the dataset, and each worker has its own copy"
        except _Refused as reason:
            return [], str(reason)
        return batches, None

    def _checksum(self) -> int:
        file = io.BytesIO()
        _StatePickler(file).dump((self._dataset, self._collate))
        return zlib.crc32(file.getbuffer())


class _StatePickler(pickle.Pickler):
    """Leaves out code, which need not be importable, and large arrays."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _GENERATORS):
            raise _Refused(_DRAWS)
        is_writable_map = isinstance(value, np.memmap) and value.mode in ("r+", "w+")
        if is_writable_map or (isinstance(value, Tensor) and value.is_shared()):
            raise _Refused(_SHARES)
        if isinstance(value, Tensor | np.ndarray) and value.nbytes > _SMALL_ARRAY:
            return int, ()
        if isinstance(value, Tensor):
            return int, (zlib.crc32(repr(value.tolist()).encode()),)  # torch's own pickle holds an address
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return int, (), (cells, value.__defaults__)
        return (int, ()) if isinstance(value, type | ModuleType) and value is not int else NotImplemented


def _isolated(function: Callable[[Any], Any], argument: Any) -> Any:
    """Stops the call before it can take from a queue or socket what the run's own workers should get."""

    def refuse_channels(frame: FrameType, event: str, called: Any) -> None:
        module = type(called.__self__).__module__ if event == "c_call" else frame.f_globals.get("__name__")
        if str(module).partition(".")[0] in _CHANNELS:
            raise _Refused(_SHARES)

    sys.setprofile(refuse_channels)
    try:
        return function(argument)
    finally:
        sys.setprofile(None)
