"""Passes over a loader that has workers: it starts as usual, and another number of workers may take over the rest."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from lit_efficient.core import log, private
from lit_efficient.core.attach import Attachments
from lit_efficient.techniques.data import draws, likeness
from lit_efficient.techniques.data.feed import Feed
from lit_efficient.techniques.data.fingerprint import fingerprint
from lit_efficient.techniques.data.workers import Crew, garbage_left_behind, started

_PROBED_BATCHES = 3


class Verdict:
    """What the passes over one loader have shown."""

    def __init__(self) -> None:
        self.is_checked = self.is_random = False
        self.batch_bytes = 0


class PassWithWorkers(Iterator[Any], private.Restartable):
    def __init__(self, feed: Feed, verdict: Verdict) -> None:
        self._feed, self._verdict = feed, verdict
        self._as_forked = feed.fingerprint()
        with Attachments() as attachments, garbage_left_behind(feed.loader.worker_init_fn) as initialize:
            for name, value in {**feed.pinning(), "worker_init_fn": initialize}.items():
                attachments.set(feed.loader, name, value)
            self._usual = private.new_iterator(feed.loader)
        self._added: Any = None
        self._has_delivered = False
        self._begin()

    def __len__(self) -> int:
        return len(self._usual)

    def __next__(self) -> Any:
        feed = self._feed
        feed.review(self._workers)
        if feed.wants_workers and self._added is None and self._has_delivered:
            self._take_over()
        with feed.pace.fetching():
            on_ready = feed.on_ready if self._can_be_read_early() else None
            self._ready += islice(self._batches, (2 if on_ready else 1) - len(self._ready))
            if not self._ready:
                raise StopIteration
        if on_ready is not None and len(self._ready) > 1:
            on_ready(self._ready[-1])
        if not self._has_delivered:
            self._verdict.batch_bytes = max(self._verdict.batch_bytes, likeness.batch_bytes(self._ready[0]))
        self._has_delivered = True
        return self._ready.popleft()

    def restart(self) -> None:
        self._stop_added()
        private.restart_iterator(self._usual, self._feed.loader)
        self._begin()

    def stop(self) -> None:
        self._stop_added()
        private.stop_workers(self._usual)

    def _begin(self) -> None:
        self._batches: Iterator[Any] = self._usual
        self._ready: deque[Any] = deque()
        self._workers, self._has_delivered = self._feed.loader.num_workers, False
        self._feed.pace.skip_batch()

    def _stop_added(self) -> None:
        added, self._added = self._added, None
        if added is not None:
            private.stop_workers(added)

    def _can_be_read_early(self) -> bool:
        """A shuffle's own generator moves on when a pass ends, which one that is cut short must not reach."""
        loader, trainer = self._feed.loader, self._feed.shared.trainer
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        is_whole = trainer.train_dataloader is loader and repr(trainer.limit_train_batches) == "1.0"
        return self._feed.has_fixed_order and (is_whole or getattr(sampler, "generator", None) is None)

    def _take_over(self) -> None:
        feed, loader = self._feed, self._feed.loader
        if (obstacle := self._obstacle()) is not None:
            feed.give_up(obstacle)
        elif (crew := feed.crew(self._verdict.batch_bytes)) is not None:
            seed = private.base_seed(self._usual) + feed.shared.trainer.global_step + 1
            self._added = _started_like(
                loader,
                crew,
                private.take_indices(self._usual),
                generator=torch.Generator().manual_seed(seed % 2**63),
                **feed.pinning(),
            )
            self._batches, self._workers = chain(self._batches, self._added), crew.workers
            feed.announce(crew, is_random=self._verdict.is_random)
            feed.pace.start_anew()

    def _obstacle(self) -> str | None:
        loader = self._feed.loader
        if not loader.in_order:
            return "with `in_order=False` the workers decide the order"
        if not self._can_be_read_early():
            return "more workers would ask its sampler further ahead, which could change what it gives"
        if (changed := self._feed.fingerprint().changed_since(self._as_forked)) is not None:
            return f"`{changed}` has changed since its workers started, and new ones would see that"
        if self._verdict.is_checked:
            return None
        self._verdict.is_checked = True
        try:
            return self._compare_two_workers()
        except Exception as error:
            return f"a trial worker failed ({log.summary(error)})"

    def _compare_two_workers(self) -> str | None:
        """Both load the same few samples from one seed. Any worker should give the same, and stay as it was."""
        loader = self._feed.loader
        indices = [index % len(loader.dataset) for index in range(_PROBED_BATCHES) for _ in range(2)]  # type: ignore[arg-type]
        iterator = _started_like(
            loader,
            Crew(2, 1),
            indices if loader.batch_sampler is None else [[index, index] for index in indices],
            collate_fn=_Probe(loader.collate_fn),
            worker_init_fn=partial(_seed_alike, loader.worker_init_fn),
        )
        try:
            batches, changes, randomness = zip(*iterator, strict=True)
        finally:
            private.stop_workers(iterator)
        self._verdict.is_random = any(randomness)
        if changed := changes[-1]:
            return f"`{changed}` changes from batch to batch, and each worker has its own copy"
        return None if likeness.same_batch(batches[::2], batches[1::2]) else "a sample depends on which worker loads it"


def _started_like(loader: DataLoader[Any], crew: Crew, keys: Any, **changes: Any) -> Any:
    options = {name: getattr(loader, name) for name in ("collate_fn", "worker_init_fn", "timeout")}
    options |= {"sampler": keys, "batch_size": None} if loader.batch_sampler is None else {"batch_sampler": keys}
    return started(loader.dataset, crew, multiprocessing_context=loader.multiprocessing_context, **options | changes)


def _seed_alike(initialize: Any, worker: int) -> None:
    if initialize is not None:
        initialize(worker)
    draws.seed_all(0)


class _Probe:
    """A collate function that also tells what has changed in its worker since the batch before, and if it drew."""

    def __init__(self, collate: Any) -> None:
        self._collate = collate
        self._earlier: Any = None

    def __call__(self, samples: Any) -> tuple[Any, str | None, bool]:
        worker = get_worker_info()
        assert worker is not None
        batch = self._collate(samples)
        with draws.counted(draws.NAMES) as drawn:
            draws.seed_all(0)
        earlier, self._earlier = self._earlier, fingerprint(worker.dataset, self._collate)
        return batch, earlier and self._earlier.changed_since(earlier), bool(drawn)
