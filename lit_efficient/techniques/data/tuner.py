"""Decides how many workers one loader should have, over all its passes."""

import math
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from torch.utils import data
from torch.utils.data import DataLoader

from lit_efficient.compat import private
from lit_efficient.core import log
from lit_efficient.techniques.data import pace
from lit_efficient.techniques.data.check import WorkerCheck
from lit_efficient.techniques.data.transfer import Transfer
from lit_efficient.techniques.data.workers import Workers

_FIXED_AT_START = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    range,
)


@dataclass(frozen=True)
class Settings:
    """What the loaders of one run have in common."""

    trainer: Trainer
    num_workers: int | None
    """The number that the user gave, or ``None`` if it is to be measured."""
    is_asked: bool
    """Whether the user asked for workers. If not, every batch has to stay exactly as it is."""
    prefetch: int
    pins: bool
    transfer: Transfer | None
    warn_no_effect: Callable[[str], None]


class Tuner:
    def __init__(self, loader: DataLoader[Any], name: str, settings: Settings) -> None:
        self.loader, self.name, self.settings = loader, name, settings
        self.pace = pace.Pace()
        self.has_given_up = False
        self.wanted = settings.num_workers or 0
        self.wait = 0.0
        """The seconds that the step waited for each batch, at the last reading."""
        self.batch_bytes: int | None = None
        self.unfit: str | None = None
        """What loading in the main process has shown against workers. It is said only once they are wanted."""
        is_checked = loader.num_workers and settings.num_workers is None and not settings.is_asked
        self.check = WorkerCheck(loader) if is_checked else None
        self._starved: pace.Reading | None = None
        self._limit = ""
        self._said: set[str] = set()

    @property
    def wants_workers(self) -> bool:
        return not self.has_given_up and self.wanted not in (0, self.loader.num_workers)

    def length(self) -> float:
        """The batches in a pass, where asking for that is known to be cheap."""
        batches = private.index_sampler(self.loader)
        return len(batches) if type(self._sampler) in _FIXED_AT_START and isinstance(batches, Sized) else math.inf

    def review(self, workers_now: int) -> None:
        """Change ``wanted`` if a new reading calls for it."""
        reading, own = self.pace.reading(), self.loader.num_workers
        if reading is None or self.has_given_up or self.settings.num_workers is not None:
            return
        self.wait = reading.wait
        if workers_now > own and self._starved is not None and reading.wait > self._starved.wait:
            self.give_up("workers made the wait no shorter")
        elif reading.starves(self.length()):
            self._starved = self._starved or reading
            busy = 1.0 if own else self._starved.computing / self._starved.wait  # not seen in workers
            wanted, self._limit = pace.within_cpus(reading.workers_needed(workers_now), self._processes, busy)
            if wanted <= own:
                self.give_up(self._limit)
            elif (obstacle := self._obstacle()) is not None:
                self.give_up(obstacle, wanted if own == 0 or self._has_fixed_order else 0)
            else:
                self.wanted = max(self.wanted, wanted)
        elif self._starved is None:
            self._say(f"keeps up (the step waits {reading.share:.0%} of the time), and is left alone", "keeps up")

    def workers(self) -> Workers | None:
        """The workers to start now, if there is room for them and they pass the check."""
        asked = Workers(self.wanted, self.settings.prefetch)
        workers, shortage = pace.within_shared_memory(asked, self.batch_bytes or 0, self._processes)
        if self.unfit is not None:
            self.give_up(self.unfit)
        elif shortage and workers.num_workers <= self.loader.num_workers:
            self.give_up(shortage)
        # At every pass, as a curriculum may have switched augmentation on.
        elif self.check is not None and (obstacle := self.check.obstacle(workers.num_workers)) is not None:
            self.give_up(obstacle, workers.num_workers)
        else:
            limit = shortage or self._limit
            self._say(f"gets {workers}{f' ({limit})' if limit else ''}{self._evidence(', as')}", str(workers))
        return None if self.has_given_up else workers

    def give_up(self, reason: str, useful_workers: int = 0) -> None:
        self.has_given_up = True
        outcome = f"is left as it is{self._evidence(', though')}: {reason}"
        if self.settings.is_asked:
            self.settings.warn_no_effect(f"the {self.name} {outcome}")
            return
        if useful_workers and self._starved is not None:
            gain = self._starved.speedup(self.loader.num_workers, useful_workers)
            outcome += f". `allow: [workers]` would give it {useful_workers}, for up to {gain:.1f}× the speed"
        self._say(outcome, "left")

    def _obstacle(self) -> str | None:
        loader = self.loader
        if not loader.num_workers:
            return None if self.settings.is_asked else "it has no workers, and their copies of a dataset can go stale"
        if not self._has_fixed_order:
            return "more workers would ask its sampler further ahead; raise the loader's `num_workers` if that is safe"
        if self.settings.is_asked:
            return None
        if not loader.in_order:
            return "with `in_order=False` the workers decide the order"
        return "new workers would hold a newer dataset than its persistent ones" if loader.persistent_workers else None

    @property
    def _has_fixed_order(self) -> bool:
        """Whether it makes no difference how far ahead the sampler is asked."""
        trainer = self.settings.trainer
        # A shuffle's own generator moves on when a pass ends, which one that is cut short must not reach.
        is_whole = trainer.train_dataloader is self.loader and repr(trainer.limit_train_batches) == "1.0"
        return type(self._sampler) in _FIXED_AT_START and (is_whole or not getattr(self._sampler, "generator", None))

    @property
    def _sampler(self) -> Any:
        batches = private.index_sampler(self.loader)
        return batches.sampler if type(batches) is data.BatchSampler else batches

    @property
    def _processes(self) -> int:
        return self.settings.trainer.num_devices

    def _evidence(self, lead: str) -> str:
        return "" if self._starved is None else f"{lead} the step waited {self._starved.share:.0%} of the time"

    def _say(self, outcome: str, topic: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            is_news = self.settings.is_asked or topic != "keeps up"
            (log.info if is_news else log.detail)(f"DataPreloading: the {self.name} {outcome}.")
