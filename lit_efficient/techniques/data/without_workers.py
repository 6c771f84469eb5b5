"""Passes over a loader that has no workers of its own: each batch is a worker's if that is safe, else loaded here."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from lit_efficient.core import log, private
from lit_efficient.techniques.data import draws, likeness, transfer
from lit_efficient.techniques.data.feed import Feed
from lit_efficient.techniques.data.fingerprint import Fingerprint
from lit_efficient.techniques.data.randomness import Randomness
from lit_efficient.techniques.data.workers import CAN_FORK, Job, Loaded, Workers

_BASE_SEED_WORDS = 2
_FIRST_SPOT_CHECK, _SPOT_CHECK_SPACING = 128, 4
_LEAST_TIMEOUT, _TIMEOUT_IN_LOADS = 60.0, 100
_PAYBACK = 3


class Trust:
    """What the passes over one loader have shown."""

    def __init__(self, feed: Feed) -> None:
        self.randomness = Randomness(feed)
        self.batch_bytes = 0
        self.is_steady = False
        """Whether the dataset has been seen to stay the same from one batch to the next."""
        self.batches_from_workers = self.next_check = 0


class PassWithoutWorkers(Iterator[Any]):
    """Asks the real sampler and moves the global generators at the very moments that torch's own iterator would."""

    def __init__(self, feed: Feed, trust: Trust) -> None:
        self._feed, self._trust, self._randomness = feed, trust, trust.randomness
        with draws.counted() as drawn:
            self._usual = private.new_iterator(feed.loader)
        if feed.loader.generator is None and drawn.get("torch") == _BASE_SEED_WORDS:
            del drawn["torch"]
        feed.shared.order_generators |= drawn.keys()
        self._indices, self._fetch = private.take_indices(self._usual), private.fetcher(self._usual)
        trainer = feed.shared.trainer
        # The base seed alone would repeat after a resume, and on each rank.
        entropy = [private.base_seed(self._usual) % 2**64, trainer.global_rank, trainer.global_step]
        self._seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        self._position = self._changes_in_a_row = self._wanted = 0
        self._seconds_a_fork = 0.0
        self._workers: Workers | None = None
        self._fingerprint: Fingerprint | None = None

    def __len__(self) -> int:
        return len(self._usual)

    def __next__(self) -> Any:
        self._feed.review(self._workers.crew.workers if self._workers else 0)
        try:
            with self._feed.pace.fetching():
                keys = self._next_keys()
                self._position += 1
                batch = self._batch(keys)
        except BaseException:
            self.stop()
            raise
        if self._workers is not None and self._position == self._feed.length():
            self.stop()  # Lightning does not ask again, and keeps a finished pass until the next
        return batch

    def stop(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.stop()

    def _next_keys(self) -> Any:
        if self._position and not self._feed.wants_workers:
            return next(self._indices)
        with draws.counted(draws.NAMES) as drawn:
            keys = next(self._indices)
        self._feed.shared.order_generators |= drawn.keys()
        return keys

    def _batch(self, keys: Any) -> Any:
        if self._feed.wants_workers:
            self._look_for_changes()
        if not self._feed.wants_workers or self._pays_to_grow():
            self.stop()
        if not self._feed.wants_workers:
            return self._pinned(self._fetch(keys))
        if self._workers is not None:
            return self._from_workers(keys, self._workers)
        if self._trust.is_steady and not self._changes_in_a_row and not self._feed.shared.trainer.sanity_checking:
            self._start_workers(keys)
        return self._load_here(keys)

    def _pays_to_grow(self) -> bool:
        """To fork a large process is slow, so late in a pass more workers are left to the next."""
        feed = self._feed
        waiting = feed.wait * (feed.length() - self._position)
        return self._wanted != feed.wanted and waiting > _PAYBACK * self._seconds_a_fork * feed.wanted

    def _load_here(self, keys: Any) -> Any:
        batch = self._randomness.load(self._fetch, keys)
        self._trust.batch_bytes = max(self._trust.batch_bytes, likeness.batch_bytes(batch))
        if (reason := likeness.unsendable(batch)) is not None and not self._feed.has_given_up:
            self._feed.give_up(reason)
        return self._pinned(batch)

    def _pinned(self, batch: Any) -> Any:
        return private.pinned(batch) if self._feed.pins_itself else batch

    def _look_for_changes(self) -> None:
        """After one change the workers start again, with new copies. What changes at every batch rules them out."""
        earlier, self._fingerprint = self._fingerprint, self._feed.fingerprint()
        changed = None if earlier is None else self._fingerprint.changed_since(earlier)
        self._changes_in_a_row = self._changes_in_a_row + 1 if changed else 0
        self._trust.is_steady |= earlier is not None and changed is None
        if changed is not None:
            self.stop()
        if self._changes_in_a_row > 2:
            self._feed.give_up(f"`{changed}` changes from batch to batch, and each worker would have its own copy")
        elif self._fingerprint.connection is not None:
            self._feed.give_up(f"`{self._fingerprint.connection}` is a connection, which processes cannot share")

    def _start_workers(self, keys: Any) -> None:
        """They begin with the batch after this one."""
        feed, randomness = self._feed, self._randomness
        repeats = 0
        while randomness.needs_more_batches:
            repeats += 1
            randomness.load(self._fetch, keys, seed=self._seed + 2**64 * repeats)
        obstacle = randomness.obstacle() if CAN_FORK else "adding workers needs Linux; set `num_workers` on the loader"
        if obstacle is not None:
            feed.give_up(obstacle)
        elif (crew := feed.crew(self._trust.batch_bytes)) is not None:
            job = Job(self._indices, self._fetch, self._seed + self._position, randomness.unsteady)
            timeout = max(_LEAST_TIMEOUT, _TIMEOUT_IN_LOADS * feed.starved.wait if feed.starved else 0)
            pin = private.pinned if feed.pins_itself else transfer.pinned if feed.shared.pins else None
            start = time.perf_counter()
            try:
                self._workers = Workers(job, crew, pin=pin, timeout=timeout, on_ready=feed.on_ready)
            except (OSError, AssertionError) as error:  # no room for a process, or this one may have no children
                feed.give_up(f"workers could not start ({log.summary(error)})")
            else:
                if self._trust.next_check:  # the first workers are announced once they have passed their check
                    feed.announce(crew, is_random=bool(randomness.used))
            self._wanted, self._seconds_a_fork = feed.wanted, (time.perf_counter() - start) / crew.workers
            feed.pace.start_anew()

    def _from_workers(self, keys: Any, workers: Workers) -> Any:
        loaded, trust = workers.take(), self._trust
        if loaded.failure is not None:
            batch = self._load_here(keys)  # raises the dataset's own error, if it is one
            return self._without_workers(batch, f"a worker failed where the main process did not ({loaded.failure})")
        if not likeness.same_keys(loaded.keys, keys):
            reason = "its sampler's next batch depends on the steps before it, and so cannot be loaded ahead"
            return self._without_workers(self._load_here(keys), reason)
        if trust.batches_from_workers >= trust.next_check:
            return self._checked(keys, loaded, workers)
        if not self._randomness.is_usual(keys, loaded.draws):
            batch = self._load_here(keys)
            self._randomness.note(keys, loaded.draws)
            obstacle = self._randomness.obstacle()
            return batch if obstacle is None else self._without_workers(batch, obstacle)
        draws.skip(loaded.draws)
        trust.batches_from_workers += 1
        return loaded.batch

    def _checked(self, keys: Any, loaded: Loaded, workers: Workers) -> Any:
        """Load a worker's batch here too. This catches what a fingerprint cannot see, such as a global variable."""
        self._feed.pace.skip_batch()
        batch = expected = self._load_here(keys)
        if self._randomness.used or loaded.draws:
            expected = self._randomness.load(self._fetch, keys, loaded.seed)
        if not likeness.same_batch(loaded.batch, expected):
            reason = "a worker's batch differed from the main process's, so loading depends on more than the index"
            return self._without_workers(batch, reason)
        if (obstacle := self._randomness.obstacle()) is not None:
            return self._without_workers(batch, obstacle)
        self._trust.next_check = _SPOT_CHECK_SPACING * self._trust.next_check or _FIRST_SPOT_CHECK
        self._feed.announce(workers.crew, is_random=bool(self._randomness.used))
        return batch

    def _without_workers(self, batch: Any, reason: str) -> Any:
        self.stop()
        used = self._trust.batches_from_workers
        self._feed.give_up(f"{reason}. Workers had loaded {used} batches before this showed" if used else reason)
        return batch
