"""What is known and decided about one loader, over all its passes."""

import math
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

from lightning.pytorch import Trainer
from torch.utils import data
from torch.utils.data import DataLoader

from lit_efficient.core import log, private
from lit_efficient.core.attach import Attachments
from lit_efficient.techniques.data import pace
from lit_efficient.techniques.data.fingerprint import Fingerprint, fingerprint
from lit_efficient.techniques.data.transfer import ToPin, Transfer
from lit_efficient.techniques.data.workers import Crew

_FIXED_AT_START = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    range,
)


@dataclass
class Shared:
    """What the loaders of one run have in common."""

    trainer: Trainer
    asked_workers: int | None
    prefetch: int
    has_accelerator: bool
    pins: bool
    transfer: Transfer | None
    warn_no_effect: Callable[[str], None]
    order_generators: set[str] = field(default_factory=set)
    """The global generators that decide which samples come when."""


class Pass(Protocol):
    def stop(self) -> None:
        """End any workers."""


class Feed:
    """Decides how many workers a loader should have. Its passes start them, or give up with a reason."""

    def __init__(self, loader: DataLoader[Any], name: str, shared: Shared) -> None:
        self.loader, self.name, self.shared = loader, name, shared
        self.attachments = Attachments()
        self.pace = pace.Pace()
        self.passes: WeakSet[Pass] = WeakSet()
        self.has_started = self.has_given_up = False
        self.wanted = shared.asked_workers or 0
        """More than the loader's own only once there is a reason."""
        self.starved: pace.Reading | None = None
        """The reading that first called for workers."""
        self.wait = 0.0
        """Seconds a batch, at the last reading."""
        self._limit = ""
        self._said: set[str] = set()

    @property
    def wants_workers(self) -> bool:
        return not self.has_given_up and self.wanted not in (0, self.loader.num_workers)

    @property
    def has_fixed_order(self) -> bool:
        """Whether the sampler is one of torch's that settle a whole pass at its first batch."""
        batches = self.loader.batch_sampler
        sampler = batches.sampler if type(batches) is data.BatchSampler else batches or self.loader.sampler
        return type(sampler) in _FIXED_AT_START

    @property
    def on_ready(self) -> Callable[[Any], None] | None:
        """What starts a batch's copy to the device early, unless a subclass may yet change the batch."""
        is_final = type(self.loader).__iter__ is DataLoader.__iter__
        return self.shared.transfer.start if self.shared.transfer is not None and is_final else None

    @property
    def pins_itself(self) -> bool:
        return self.loader.pin_memory and self.shared.has_accelerator

    def pinning(self) -> dict[str, Any]:
        """The settings with which workers like the loader's own give pinned batches, if they should."""
        if self.loader.pin_memory or not self.shared.pins:
            return {"pin_memory": self.loader.pin_memory}
        return {"pin_memory": True, "collate_fn": partial(ToPin, self.loader.collate_fn)}

    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.loader.dataset, self.loader.collate_fn)

    def review(self, workers_now: int) -> None:
        """Change ``wanted`` if a new reading calls for it."""
        reading = self.pace.reading()
        if reading is None or self.has_given_up or self.shared.asked_workers is not None:
            return
        self.wait = reading.wait
        if workers_now > self.loader.num_workers and self.starved is not None and reading.wait > self.starved.wait:
            self.give_up("workers made the wait no shorter")
        elif reading.starves(self.length()):
            self.starved = self.starved or reading
            busy = 1.0 if self.loader.num_workers else self.starved.computing / self.starved.wait  # not seen in workers
            wanted, self._limit = pace.within_cpus(reading.workers_needed(workers_now), self._processes, busy)
            if wanted <= self.loader.num_workers:
                self.give_up(self._limit)
            self.wanted = max(self.wanted, wanted)
        elif self.starved is None:
            self._say("keeps up", f"keeps up (the step waits {reading.share:.0%} of the time), and is left alone")

    def crew(self, batch_bytes: int) -> Crew | None:
        """The workers to start now, if there is room for them."""
        asked = Crew(self.wanted, self.shared.prefetch)
        crew, shortage = pace.within_shared_memory(asked, batch_bytes, self._processes)
        if shortage and crew.workers <= self.loader.num_workers:
            self.give_up(shortage)
            return None
        self._limit = shortage or self._limit
        return crew

    def announce(self, crew: Crew, *, is_random: bool) -> None:
        parts = [f"gets {crew}{f' ({self._limit})' if self._limit else ''}{self._evidence(', as')}"]
        if is_random:
            parts.append("Samples and their order are unchanged, but random augmentations get other draws")
        self._say(str(crew), ". ".join(parts))

    def give_up(self, reason: str) -> None:
        self.has_given_up = True
        self.shared.warn_no_effect(f"the {self.name} is left as it is{self._evidence(', though')}: {reason}")

    def release(self) -> None:
        """End all workers, and leave the loader as it was."""
        for each in list(self.passes):
            each.stop()
        self.attachments.close()

    @property
    def _processes(self) -> int:
        return self.shared.trainer.num_devices

    def length(self) -> float:
        """The batches in a pass, where asking for that is known to be cheap."""
        batches = self.loader.sampler if self.loader.batch_sampler is None else self.loader.batch_sampler
        return len(batches) if self.has_fixed_order and isinstance(batches, Sized) else math.inf

    def _evidence(self, lead: str) -> str:
        return "" if self.starved is None else f"{lead} the step waited {self.starved.share:.0%} of the time"

    def _say(self, topic: str, outcome: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.info(f"DataPreloading: the {self.name} {outcome}.")


class PassMaker:
    """Stands in a loader for its way to start a pass. A pickle or deep copy of the loader gets the usual way back."""

    def __init__(self, feed: Feed, make: Callable[[], Any]) -> None:
        self._feed, self._make = feed, make

    def __call__(self) -> Any:
        self._feed.has_started = True
        self._feed.pace.skip_batch()
        made = self._make()
        self._feed.passes.add(made)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (private.new_iterator, self._feed.loader)
