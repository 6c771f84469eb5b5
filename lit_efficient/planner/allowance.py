"""How long planning may take."""

import math
import time

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lit_efficient.core import log
from lit_efficient.core.technique import callbacks_of

_SHARE_OF_A_RUN = 0.1
_STEPS = 20
_SHARE_OF_A_SHORT_RUN = 0.25
_STEPS_FOR_THE_SIZE_SEARCH = 6
_FEWEST_BATCHES = 40
_QUIET_SECONDS = 2.0


class Allowance:
    """10% of the run or 20 steps, whichever is more; but those 20 only up to a quarter of the run."""

    def __init__(self, trainer: Trainer, batches: float, *, is_unlimited: bool = False) -> None:
        timers = (each.time_remaining() for each in callbacks_of(trainer) if isinstance(each, Timer))
        self._most_seconds = min((left for left in timers if left is not None), default=math.inf)
        # A stream may end at any moment, so it gets the 20 steps and no more.
        self.knows_length = trainer.estimated_stepping_batches >= 0 or self._most_seconds < math.inf
        self._batches = batches if self.knows_length else _STEPS / _SHARE_OF_A_RUN
        self._is_unlimited = is_unlimited
        self.step_seconds = 0.0
        self._start = time.perf_counter()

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
        return self.batches < _FEWEST_BATCHES and not self._is_unlimited

    def covers(self, seconds: float) -> bool:
        return self._is_unlimited or self.run_covers(seconds)

    def run_covers(self, seconds: float) -> bool:
        steps = max(_SHARE_OF_A_RUN * self.batches, min(_STEPS, _SHARE_OF_A_SHORT_RUN * self.batches))
        spent = 0 if self._is_unlimited else self.spent
        return spent + seconds <= (steps - _STEPS_FOR_THE_SIZE_SEARCH) * self.step_seconds

    def show(self, doing: str) -> None:
        """A plan that is made in a moment needs no progress."""
        if self._is_unlimited or self.spent > _QUIET_SECONDS:
            log.info(f"Planning, {self.spent:.0f} s: {doing}")
