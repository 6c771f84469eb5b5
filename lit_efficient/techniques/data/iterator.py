"""One pass over a loader: it starts as torch's does, and workers that were asked for may take over the rest."""

import math
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from lit_efficient.compat import private
from lit_efficient.core import log
from lit_efficient.core.generators import generator_states, generators_restored
from lit_efficient.techniques.data import batches
from lit_efficient.techniques.data.seeding import SeededIndices, SeededSampler, seeded
from lit_efficient.techniques.data.transfer import ToPin
from lit_efficient.techniques.data.tuner import Tuner
from lit_efficient.techniques.data.workers import start_iterator

_CPU = torch.device("cpu")
_PAYBACK = 3


class PreloadingIterator(Iterator[Any], private.Restartable):
    def __init__(self, tuner: Tuner) -> None:
        self._tuner, self._loader, settings = tuner, tuner.loader, tuner.settings
        # Workers that start in mid-pass hold a newer copy of the dataset, and need seeds that ignore when they did.
        self._may_take_over = settings.is_asked and settings.num_workers != 0
        self._loads_here = self._may_take_over and not self._loader.num_workers
        self._added: list[Any] = []
        self._seconds_a_fork = 0.0
        changes = tuner.check.settings() if tuner.check is not None and not tuner.has_given_up else {}
        if self._loader.num_workers:
            changes = self._with_pinning(changes)
            can_grow = tuner.wants_workers and tuner.batch_bytes is not None and not self._loader.persistent_workers
            if can_grow and (workers := tuner.workers()) is not None:
                changes |= workers._asdict()
        self._first_workers = changes.get("num_workers", self._loader.num_workers)
        sampler = SeededSampler(self._loader, settings.trainer) if self._may_take_over else None
        self._first = start_iterator(self._loader, sampler, **changes)
        self._begin()
        self._wanted = tuner.wanted if "num_workers" in changes else 0

    def __len__(self) -> int:
        return len(self._first)

    def __next__(self) -> Any:
        tuner = self._tuner
        tuner.review(self._workers)
        with tuner.pace.fetching():
            if self._loads_here and not self._added and not self._pending:
                self._pending.append(self._next_indices())
            if self._loads_here and tuner.has_given_up:
                self._stop_added()
            elif self._should_take_over():
                self._take_over()
            batch = self._next_batch()
        if not self._position and (self._may_take_over or tuner.check is not None):
            self._inspect(batch)
        self._position += 1
        if self._loads_here and self._added and self._position >= self._planned_batches():
            self._stop_added()  # Lightning does not ask again, and keeps a finished pass until the next
        return batch

    def restart(self) -> None:
        self._stop_added()
        private.restart_iterator(self._first, self._loader)
        self._begin()

    def stop(self) -> None:
        self._stop_added()
        if self._loader.num_workers:
            private.stop_workers(self._first)

    def _begin(self) -> None:
        self._position = self._wanted = 0
        self._workers = self._first_workers
        self._indices = private.swap_indices(self._first) if self._loads_here else iter(())
        self._pending: deque[SeededIndices] = deque()
        """The indices that have been drawn but not delivered, so that this process can load them if workers fail."""
        self._sources = deque([] if self._loads_here else [self._copied_early(self._first)])
        self._tuner.pace.skip_batch()

    def _next_batch(self) -> Any:
        while self._sources:
            try:
                batch = next(self._sources[0])
            except StopIteration:
                self._sources.popleft()
            except Exception as error:
                if not self._loads_here or not self._pending:
                    raise
                self._stop_added()
                batch = self._load_here()  # raises the dataset's own error, if it is one
                self._tuner.give_up(f"a worker failed where the main process did not ({log.summary(error)})")
                return batch
            else:
                if self._loads_here:
                    self._pending.popleft()
                return batch
        if not self._loads_here:
            raise StopIteration
        return self._load_here()

    def _next_indices(self) -> SeededIndices:
        tuner = self._tuner
        if not self._position or tuner.has_given_up or tuner.settings.num_workers is not None:
            return next(self._indices)
        before, indices = generator_states(), next(self._indices)
        if generator_states() != before:
            tuner.unfit = "its sampler draws at every batch, so timing would decide the order; set `num_workers`"
        return indices

    def _load_here(self) -> Any:
        request = self._pending.popleft() if self._pending else next(self._indices)
        with generators_restored(_CPU):
            private.swap_indices(self._first, [seeded(request.indices, request.seed)])
            return next(self._first)

    def _inspect(self, batch: Any) -> None:
        tuner = self._tuner
        tuner.batch_bytes = max(tuner.batch_bytes or 0, batches.batch_bytes(batch))
        if self._loads_here:
            tuner.unfit = tuner.unfit or batches.unsendable(batch)

    def _should_take_over(self) -> bool:
        tuner = self._tuner
        if not (self._may_take_over and tuner.wants_workers and tuner.wanted != self._wanted):
            return False
        if tuner.batch_bytes is None or tuner.settings.trainer.sanity_checking:
            return False
        # To fork a large process is slow, so late in a pass more workers are left to the next.
        left = self._planned_batches() - self._position
        return left > 0 and (not self._added or tuner.wait * left > _PAYBACK * self._seconds_a_fork * tuner.wanted)

    def _take_over(self) -> None:
        """Earlier workers finish what they were given, and new ones get the indices after those."""
        tuner, self._wanted = self._tuner, self._tuner.wanted
        if (workers := tuner.workers()) is None or workers.num_workers == self._workers:
            return
        changes = self._with_pinning(workers._asdict())
        changes |= {"generator": torch.Generator(), "persistent_workers": False, "in_order": True}
        indices: Iterator[Any]
        if self._added or not self._loads_here:
            indices = private.swap_indices((self._added or [self._first])[-1])
        else:
            # A shuffle's own generator moves on when its pass ends, which must not happen sooner than without workers.
            left = self._planned_batches() - self._position - len(self._pending)
            ahead = islice(self._indices, None if left == math.inf else max(0, int(left)))
            indices = chain(list(self._pending), _noted(ahead, self._pending))
        if not self._loader.num_workers and sys.platform == "linux":
            changes["multiprocessing_context"] = torch.multiprocessing.get_context("fork")  # nothing is pickled
        start = time.perf_counter()
        try:
            self._added.append(start_iterator(self._loader, indices, **changes))
        except Exception as error:  # no room for a process, or this one may have no children
            private.swap_indices((self._added or [self._first])[-1], indices)
            tuner.give_up(f"workers could not start ({log.summary(error)})")
            return
        self._seconds_a_fork = (time.perf_counter() - start) / workers.num_workers
        self._sources.append(self._copied_early(self._added[-1]))
        self._workers = workers.num_workers
        tuner.pace.start_anew()

    def _stop_added(self) -> None:
        while self._added:
            private.stop_workers(self._added.pop())
            self._sources.clear()

    def _planned_batches(self) -> float:
        """Return the most batches that Lightning will take. Anyone who takes more gets them from this process."""
        trainer = self._tuner.settings.trainer
        limits: Any = [trainer.num_training_batches] if trainer.training else [math.inf]
        if trainer.validating:
            limits = trainer.num_val_batches
        return min(self._tuner.length(), max(limits, default=math.inf))

    def _with_pinning(self, changes: dict[str, Any]) -> dict[str, Any]:
        if self._loader.pin_memory or not self._tuner.settings.pins:
            return changes
        collate = changes.get("collate_fn", self._loader.collate_fn)
        return changes | {"pin_memory": True, "collate_fn": partial(ToPin, collate)}

    def _copied_early(self, iterator: Any) -> Iterator[Any]:
        transfer = self._tuner.settings.transfer
        is_final = type(self._loader).__iter__ is DataLoader.__iter__  # a subclass may yet change the batch
        if transfer is None or not is_final or private.batches_in_flight(iterator) < 2:
            return iterator
        return _one_ahead(iterator, transfer.start)


def _noted(requests: Iterable[SeededIndices], pending: deque[SeededIndices]) -> Iterator[SeededIndices]:
    for request in requests:
        pending.append(request)
        yield request


def _one_ahead(iterator: Any, on_ready: Callable[[Any], None]) -> Iterator[Any]:
    """Holds one of the batches that workers have loaded ahead, so the sampler is asked no sooner than without it."""
    with private.no_new_indices(iterator):
        held = list(islice(iterator, 1))
    while held:
        try:
            held += islice(iterator, 1)
        except Exception as error:  # of a batch that the run may never ask for
            traceback.clear_frames(error.__traceback__)  # their cycle would keep the workers alive
            yield held.pop()
            raise
        if len(held) > 1:
            on_ready(held[1])
        yield held.pop(0)
