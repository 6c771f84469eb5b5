"""How long planning may take."""

import math
import time

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lit_efficient.core import log, packages
from lit_efficient.core.technique import callbacks_of

_STEPS = 3
_SHARE_OF_A_RUN = 0.1
_SHORT_RUN = 100
_BATCHES_OF_A_STREAM = 200
_FEWEST_BATCHES = 40
_QUIET_SECONDS, _SECONDS_BETWEEN_LINES = 3.0, 15.0


class TimeBudget:
    """Three steps' time, and a tenth of the run beyond its first 100 batches."""

    def __init__(self, trainer: Trainer, *, is_unlimited: bool = False) -> None:
        timers = (each.time_remaining() for each in callbacks_of(trainer) if packages.is_a(each, Timer))
        self._most_seconds = min((left for left in timers if left is not None), default=math.inf)
        # A stream may end at any moment, so it is taken to be short.
        self.knows_length = trainer.estimated_stepping_batches >= 0 or self._most_seconds < math.inf
        batches = (trainer.estimated_stepping_batches - trainer.global_step) * trainer.accumulate_grad_batches
        batches = math.inf if trainer.estimated_stepping_batches < 0 else batches
        self._batches = batches if self.knows_length else _BATCHES_OF_A_STREAM
        self.is_unlimited = is_unlimited
        self.step_seconds = 0.0
        self._start, self._quiet_until = time.perf_counter(), _QUIET_SECONDS

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._start

    @property
    def batches(self) -> float:
        """Those left in the run, whose ``max_time`` counts once a step has been timed."""
        return min(self._batches, self._most_seconds / self.step_seconds) if self.step_seconds else self._batches

    @property
    def is_too_short(self) -> bool:
        """Whether making it fit and checking it leave no time to compare anything."""
        return self.batches < _FEWEST_BATCHES and not self.is_unlimited

    def covers(self, seconds: float) -> bool:
        return self.is_unlimited or self.run_covers(seconds)

    def run_covers(self, seconds: float) -> bool:
        steps = _STEPS + _SHARE_OF_A_RUN * max(0, self.batches - _SHORT_RUN)
        spent = 0 if self.is_unlimited else self.spent
        return spent + seconds <= steps * self.step_seconds

    def show(self, doing: str) -> None:
        """A plan that is made in a moment needs no progress."""
        if self.is_unlimited or self.spent > self._quiet_until:
            self._quiet_until = self.spent + _SECONDS_BETWEEN_LINES
            log.info(f"Planning, {self.spent:.0f} s: {doing}")
