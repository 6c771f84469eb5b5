"""Measures how long a step waits for its loader, and works out the workers that would end the wait."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple

from lit_efficient.core import limits
from lit_efficient.core.sizes import show
from lit_efficient.techniques.data.workers import Workers

_FIRST_WINDOW, _WINDOW = 3, 16
_SHARE_WORTH_ENDING = 0.1
# Taking a batch from a worker costs about a millisecond, and starting workers some tens of them in each pass.
_LEAST_WAIT, _LEAST_WAIT_IN_A_PASS = 0.002, 0.1
_HEADROOM = 1.25
_MOST_WORKERS_A_CPU = 4
_USABLE_SHARE_OF_SHARED_MEMORY = 0.8
_BATCHES_IN_USE = 2


class Reading(NamedTuple):
    """The mean seconds that a batch spent in the wait for the loader, and in the step."""

    wait: float
    step: float
    computing: float
    """This process's CPU time during the wait."""

    @property
    def share(self) -> float:
        return self.wait / (self.wait + self.step)

    def starves(self, batches: float) -> bool:
        is_long = self.wait > _LEAST_WAIT and self.wait * batches > _LEAST_WAIT_IN_A_PASS
        return is_long and self.share > _SHARE_WORTH_ENDING

    def workers_needed(self, now: int) -> int:
        return math.ceil(_HEADROOM * self._load(now) / self.step)

    def speedup(self, now: int, workers: int) -> float:
        """Return the gain at best, if the workers take no time from the step or each other."""
        return (self.wait + self.step) / max(self.step, self._load(now) / workers)

    def _load(self, workers: int) -> float:
        """The time that one process takes to load a batch."""
        return workers * (self.wait + self.step) if workers else self.wait


class Pace:
    """Readings over windows of batches. The first batch of a pass is left out: it starts files and workers."""

    def __init__(self) -> None:
        self._window = _FIRST_WINDOW
        self._batches: list[Reading] = []
        self._delivered: float | None = None

    @contextmanager
    def fetching(self) -> Iterator[None]:
        start, computed = time.perf_counter(), time.process_time()
        yield
        end = time.perf_counter()
        if self._delivered is not None:
            self._batches.append(Reading(end - start, start - self._delivered, time.process_time() - computed))
        self._delivered = end

    def skip_batch(self) -> None:
        """Leave out the batch that is being fetched, or else the next."""
        self._delivered = None

    def start_anew(self) -> None:
        self._batches, self._delivered = [], None

    def reading(self) -> Reading | None:
        """Return the means of a full window, once. The longest times are dropped, as they may include a validation."""
        if len(self._batches) < self._window:
            return None
        batches, self._batches, self._window = self._batches, [], _WINDOW
        return Reading(*(fmean(sorted(times)[:-1]) for times in zip(*batches, strict=True)))


def within_cpus(workers: int, processes: int, busy: float) -> tuple[int, str]:
    """The workers that each of the machine's training ``processes`` may have, and why they are fewer.

    ``busy`` is the share of its time in which a worker computes. Those that mostly wait for storage share a CPU.
    """
    cpus = max(1, limits.usable_cpus() // processes)
    most = cpus * (_MOST_WORKERS_A_CPU if busy < 1 / _MOST_WORKERS_A_CPU else 1)
    return min(workers, most), f"limited by {cpus} CPU{'s' * (cpus != 1)}" if workers > most else ""


def within_shared_memory(asked: Workers, batch_bytes: int, processes: int) -> tuple[Workers, str]:
    """Batches wait in shared memory, and a worker that finds it full dies of a bus error."""
    free = limits.free_shared_memory()
    room = int(_USABLE_SHARE_OF_SHARED_MEMORY * free / processes / max(batch_bytes, 1)) - _BATCHES_IN_USE
    if asked.num_workers * asked.prefetch_factor <= room:
        return asked, ""
    workers = max(0, min(asked.num_workers, room))
    reason = (
        f"shared memory has {show(free)} free and a batch takes {show(batch_bytes)}; "
        "give the container more, as with `docker run --shm-size`"
    )
    return Workers(workers, room // workers if workers else 1), reason
