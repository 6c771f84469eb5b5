"""Measures the speed-up that the report gives, by running a few real steps without the strategy's techniques.

Those steps have fixed numbers, and a rule decides whether they run, so a seed repeats the run. A step is timed from the
end of the one before it, which includes loading, logging and all of this library's own work.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lit_efficient.compat import private
from lit_efficient.core import ambient, timer, tree
from lit_efficient.core.report import Gain
from lit_efficient.core.steps import TRAINING
from lit_efficient.core.technique import Run
from lit_efficient.planner.speed import CLEAR_GAIN
from lit_efficient.planner.switching import Switching
from lit_efficient.techniques.batching.callbacks import MicroBatching
from lit_efficient.techniques.batching.scaling import BatchScaling
from lit_efficient.techniques.recomputation.fitting import Fitter

TIMED_STEPS, _PLAIN_STEPS = range(4, 12), (5, 7, 9, 11)
"""The optimizer steps that are timed, and those among them that run plain, counted from the start of training."""
BYTES_OF_A_LOGIT = 16
# What plain steps may add to a run's time, and what they may take of the room for activations.
_SHARE_OF_A_RUN, _SHARE_OF_THE_ROOM = 0.15, 0.7


class _Batch(NamedTuple):
    """Records the time and the size of one timed batch."""

    step: int
    seconds: float
    size: float
    real_size: float | None
    """The size without the padding that was skipped, or ``None`` for a plain batch."""


class SpeedUp:
    """Times a run against plain steps. Call ``begin`` after the first batch, then ``run_batch`` while ``is_open``."""

    def __init__(self, run: Run, switching: Switching) -> None:
        self._run, self._switching, self._device = run, switching, run.trainer.strategy.root_device
        self._batches: list[_Batch] = []
        self._ended = self._ratio = 0.0
        self._why_not: str | None = None
        self.is_open = False

    @property
    def step(self) -> int:
        return private.total_batch_index(self._run.trainer) // self._run.trainer.accumulate_grad_batches

    def begin(self, batch: Any, share: float, logits: int, steps: float) -> None:
        """Decide whether to time. ``share`` of the batch was computed, and the run has so many ``steps``, or 0."""
        fitter = self._run.service(Fitter)
        fixed, self._first_size = fitter.budget.fixed(), _size_of(batch)
        # An unfused optimizer takes a copy of the gradients.
        self._room = _SHARE_OF_THE_ROOM * (fitter.budget.limit.usable - fixed.total - fixed.gradients)
        self._need = (fitter.need(TRAINING) or 0) / share + BYTES_OF_A_LOGIT * logits
        if self.step >= TIMED_STEPS.stop or _SHARE_OF_A_RUN * steps < max(1.5, 1 / share - 1) * len(_PLAIN_STEPS):
            self._why_not = "this run spends no steps on timing plain ones"
        elif self._run.find(BatchScaling) or self._run.find(MicroBatching):
            self._why_not = "the batch was sized for the techniques"
        elif not self._fits(batch):
            self._why_not = "a plain step might not fit"
        self.is_open = self._run.report_waits = self._why_not is None

    def run_batch(self, call: Callable[[], Any], batch: Any, real_share: Callable[[], float]) -> Any:
        run, setup, step = self._run, self._switching.setup, self.step
        if step >= TIMED_STEPS.stop:
            self._close()
            return call()
        is_plain = run.is_plain_step = step in _PLAIN_STEPS and self._fits(batch)
        self._switching.use(setup.plain if is_plain else setup)
        try:
            output = call()
        finally:
            # Running out of memory ends a plain step. The monitor's counting slows any.
            is_typical = run.is_plain_step == is_plain and not private.has_dispatch_modes()
            run.is_plain_step = False
            self._switching.use(setup)
        timer.wait_for(self._device)
        start, self._ended, size = self._ended, time.perf_counter(), _size_of(batch)
        if step in TIMED_STEPS and start and is_typical:
            self._batches.append(_Batch(step, self._ended - start, size, None if is_plain else size * real_share()))
        return output

    def row(self, further: float = 1.0) -> tuple[str, str]:
        """Return the report's row. ``further`` is the speed-up that other techniques have added since the timing."""
        if not self._ratio:
            return "speed-up", f"none is given, as {self._why_not or 'the run has ended before it was timed'}"
        ratio, basis = self._ratio * further, "real steps, timed in turns with plain ones"
        if ratio < CLEAR_GAIN:
            return Gain(basis, f"nothing is gained in speed on this model ({ratio:.2f}× plain Lightning)")
        return Gain(basis, f"{ratio:.1f}× as fast as plain Lightning")

    def _fits(self, batch: Any) -> bool:
        growth = max(1, _size_of(batch) / self._first_size)
        fits = self._need * growth**2 <= self._room and not ambient.offloaded  # attention may be quadratic
        return self._run.trainer.strategy.reduce_boolean_decision(fits, all=True)

    def _close(self) -> None:
        """End the timing, and work out the speed-up from the time for each value, since batches differ in size."""
        self.is_open = self._run.report_waits = False
        torch.cuda.empty_cache()  # the plain steps have left larger blocks than later ones will use
        plain, own = ([each for each in self._batches if (each.real_size is None) is kind] for kind in (True, False))
        if min(len({each.step for each in way}) for way in (plain, own)) < len(_PLAIN_STEPS) - 1:
            self._why_not = "too few plain steps could be timed"
            return
        share = sum(each.real_size or 0 for each in own) / sum(each.size for each in own)
        self._ratio = _seconds_for_one(plain) / (share * _seconds_for_one(own))


def _seconds_for_one(batches: list[_Batch]) -> float:
    """Return the median time for one value, as a step may have warmed a kernel up or have followed a validation."""
    steps = ([each for each in batches if each.step == step] for step in {each.step for each in batches})
    return statistics.median(sum(b.seconds for b in own) / sum(b.real_size or b.size for b in own) for own in steps)


def _size_of(batch: Any) -> int:
    return max(1, sum(each.numel() for each in tree.tensors(batch) if not each.is_nested))
