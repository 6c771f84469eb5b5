"""Forked processes that load the batches which the sampler is expected to ask for.

A fork has its own copy of the running sampler, so it can look ahead while the real one is asked for each batch at the
usual time. A batch is used only if the real sampler then asks for just those samples.
"""

import gc
import os
import stat
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lit_efficient.core import log, private
from lit_efficient.core.generators import remember_generators
from lit_efficient.techniques.data import draws
from lit_efficient.techniques.data.draws import Draws

CAN_FORK = sys.platform == "linux"

Pin = Callable[[Any], Any]
Initializer = Callable[[int], None]

_OWN_FILES = Path("/proc/self/fd")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Crew:
    workers: int
    prefetch: int

    def __str__(self) -> str:
        return f"{self.workers} worker{'s' * (self.workers != 1)}, {self.prefetch} ahead each"


@dataclass
class Loaded:
    """One batch from a worker, or why there is none."""

    keys: Any = None
    batch: Any = None
    seed: int = 0
    draws: Draws = field(default_factory=dict)
    failure: str | None = None


@dataclass(frozen=True)
class Job:
    indices: Iterator[Any]
    fetch: Callable[[Any], Any]
    seed: int
    """Of the first batch; the next has the next number, so that draws do not depend on the number of workers."""
    uncountable: frozenset[str]


class Workers:
    """``pin`` pins a batch, on a thread of its own. ``on_ready`` is told of each batch one turn before it is taken."""

    def __init__(
        self, job: Job, crew: Crew, *, pin: Pin | None, timeout: float, on_ready: Callable[[Any], None] | None
    ) -> None:
        self.crew, self._on_ready = crew, on_ready
        self._ready: deque[Loaded] = deque()
        self._parcels: Any = started(
            _Ahead(job),
            crew,
            batch_size=None,
            collate_fn=partial(_Parcel, pin),
            pin_memory=pin is not None,
            timeout=timeout,
            multiprocessing_context="fork",
        )

    def take(self) -> Loaded:
        while len(self._ready) < (2 if self._on_ready else 1):
            self._ready.append(self._receive())
        if self._on_ready is not None:
            self._on_ready(self._ready[-1].batch)
        return self._ready.popleft()

    def stop(self) -> None:
        private.stop_workers(self._parcels)

    def _receive(self) -> Loaded:
        try:
            return next(self._parcels).open()
        except Exception as error:  # a worker died or hangs
            return Loaded(failure=log.summary(error))


def started(dataset: Any, crew: Crew, **options: Any) -> Any:
    """The iterator of a new loader, which takes nothing from the global generators."""
    options = {"generator": torch.Generator(), **options}
    with warnings.catch_warnings(), garbage_left_behind(options.get("worker_init_fn")) as options["worker_init_fn"]:
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more than the CPUs only if the user asked
        return iter(DataLoader(dataset, num_workers=crew.workers, prefetch_factor=crew.prefetch, **options))


@contextmanager
def garbage_left_behind(initialize: Initializer | None) -> Iterator[Initializer]:
    """Gives the ``worker_init_fn`` for workers forked in the block, which will not collect this process's garbage.

    In mid-training that holds CUDA tensors and events, and to free one ends a forked process.
    """
    collects = gc.isenabled()
    gc.disable()
    try:
        yield partial(_collect_only_own, collects, initialize)
    finally:
        if collects:
            gc.enable()


def _collect_only_own(collects: bool, initialize: Initializer | None, worker: int) -> None:
    gc.freeze()
    if collects:
        gc.enable()
    if initialize is not None:
        initialize(worker)


class _Parcel:
    """Pickled by the worker itself: an error in the queue's own thread would leave the main process waiting."""

    def __init__(self, pin: Pin | None, loaded: Loaded) -> None:
        self._pin = pin
        try:
            self._content: bytes | Loaded = bytes(ForkingPickler.dumps(loaded))
        except Exception as error:
            self._content = Loaded(failure=log.summary(error))

    def open(self) -> Loaded:
        if isinstance(self._content, bytes):
            self._content = ForkingPickler.loads(self._content)
        assert isinstance(self._content, Loaded)
        return self._content

    def pin_memory(self) -> "_Parcel":
        """Called by the loader's pinning thread."""
        assert self._pin is not None
        self.open().batch = self._pin(self.open().batch)
        return self


class _Ahead(IterableDataset[Loaded]):
    """Made in the main process just before the fork, and iterated in each worker."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._sampler_generators = remember_generators(_CPU)
        self._offsets = _offsets_of_open_files()

    def __iter__(self) -> Iterator[Loaded]:
        worker = get_worker_info()
        assert worker is not None
        private.hide_worker()
        _reopen(self._offsets)
        # It never ends: torch would end the worker too, and with it the tensors of its parcels that are still unopened.
        for position in count():
            try:
                keys = self._next_keys()
                if position % worker.num_workers == worker.id:
                    yield Loaded() if keys is None else self._load(keys, self._job.seed + position)
            except Exception as error:  # the main process loads the batch again, and so raises it with its traceback
                yield Loaded(failure=log.summary(error))

    def _next_keys(self) -> Any:
        self._sampler_generators()
        keys = next(self._job.indices, None)
        self._sampler_generators = remember_generators(_CPU)
        return keys

    def _load(self, keys: Any, seed: int) -> Loaded:
        draws.seed_all(seed)
        with draws.counted(self._job.uncountable) as drawn:
            batch = self._job.fetch(keys)
        return Loaded(keys, batch, seed, drawn)


def _offsets_of_open_files() -> dict[int, int]:
    offsets = {}
    for entry in _OWN_FILES.iterdir():
        with suppress(OSError):
            # The link's own mode says whether the file is open for reading.
            if int(entry.name) > 2 and entry.lstat().st_mode & stat.S_IRUSR and entry.is_file():
                offsets[int(entry.name)] = os.lseek(int(entry.name), 0, os.SEEK_CUR)
    return offsets


def _reopen(offsets: dict[int, int]) -> None:
    """Forks share the position in an open file, so one's `seek` would make another read the wrong sample."""
    for descriptor, offset in offsets.items():
        link = _OWN_FILES / str(descriptor)
        with suppress(OSError):
            own = os.open(link, os.O_RDWR if link.lstat().st_mode & stat.S_IWUSR else os.O_RDONLY)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, descriptor)
            os.close(own)
