"""What is known of one step's memory, whole and in slices, and what running out of it has taught."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from lit_efficient.step.check import GradientCheck
from lit_efficient.step.layout import Layout
from lit_efficient.step.plan import Slicing
from lit_efficient.step.sampling import first_samples
from lit_efficient.step.sizing import Sizer
from lit_efficient.step.slicing import SliceBudget, SlicedMemory, Slicer
from lit_efficient.trials.budget import Budget
from lit_efficient.trials.estimator import MemoryEstimator
from lit_efficient.trials.memory_limit import TRIES_AT_SMALLEST
from lit_efficient.trials.steps import Failure, StepTrials
from lit_efficient.trials.workload import Call, Workload

# Each time that a step outgrows its trials, a little more is put down to chance.
_GROWTH_ALLOWANCE = 1.1


class BatchFitter:
    def __init__(self, budget: Budget, sizer: Sizer, slicer: Slicer | None) -> None:
        self._budget, self.sizer, self.slicer = budget, sizer, slicer
        self._shortages: list[range] = []
        self._outgrown: list[Call] = []
        self._is_unguarded = False
        self.forget()

    def forget(self) -> None:
        self.estimator = MemoryEstimator(self._budget)
        self.sliced = None if self.slicer is None else SlicedMemory(self.slicer, self._budget)

    @property
    def has_started(self) -> bool:
        """Whether a trial has been measured, or stopped for its size."""
        return self.estimator.has_measured or self.estimator.has_stopped

    @property
    def prefers_slices(self) -> bool:
        return self.slicer is not None and self.slicer.is_asked

    def start(self, layout: Layout, trials: StepTrials, room: float) -> Failure | None:
        """Measure one row, and the optimizer."""
        if self.estimator.trials_left <= 0:
            return None
        with_optimizer = trials.trains and not self._budget.knows_optimizer
        return self.estimator.start(first_samples(layout), trials, room, with_optimizer=with_optimizer, is_first=True)

    def peak(self, layout: Layout, rows: Sequence[int]) -> float:
        """By prediction. A whole batch that does not fit runs in slices."""
        peak = self.estimator.peak(layout.shape(rows))
        is_sliced = self.sliced is not None and len(rows) == layout.count and peak > self._budget.room
        return min(peak, self.sliced.least(layout.shape())) if self.sliced and is_sliced else peak

    def least(
        self,
        layout: Layout,
        rows: Sequence[int],
        trials: StepTrials | None,
        check: GradientCheck | None,
        most: float,
        room: float | None = None,
    ) -> float:
        """The bytes for the activations of ``rows``, measured as far as predictions do not show them to fit."""
        room = self._budget.room if room is None else room
        may_slice = self.sliced is not None and len(rows) == layout.count
        if self.sliced is not None and may_slice and self.sliced.least(layout.shape()) <= room:
            return min(self.estimator.peak(layout.shape()), self.sliced.least(layout.shape()))
        peak = self.estimator.sharpened(layout.for_trial(rows), trials, room, most)
        if peak <= room or self.sliced is None or not may_slice:
            return peak
        peak = min(peak, self.sliced.peak(layout, trials, check, room))
        # The run is about to end, and its error should say by how much it has missed.
        return peak if peak <= most else min(peak, self.sliced.peak(layout, trials, None, room, self._budget.spare()))

    def guards(self, layout: Layout, groups: tuple[range, ...], room: float) -> tuple[Slicing | None, Workload | None]:
        """How the batch runs in slices, if it has to, and the most work that its memory was predicted for."""
        shape, share = layout.shape(max(groups, key=len)), self._share(layout)
        most_work, slicing = self.estimator.most_work(shape), None
        if self.sliced is not None and len(groups) == 1:
            budget = None
            if self.estimator.peak(shape) > room and self.sliced.least(shape) < self.estimator.peak(shape):
                budget, most_work = self.sliced.slice_budget(shape, room), self.sliced.most_work(shape)
            if share < 1:
                budget = replace(budget or SliceBudget(math.inf), keeps=False, share=share)
            slicing = None if budget is None else partial(self.sliced.slicer.within, budget)
        if most_work is None or self._is_unguarded or not self._budget.has_asked_limit:
            return slicing, None
        allowed = {
            call: values * _GROWTH_ALLOWANCE ** (1 + self._outgrown.count(call)) for call, values in most_work.items()
        }
        # A call that trials keep missing depends on rows that they do not have.
        return slicing, {call: math.inf for call in self._outgrown if self._outgrown.count(call) > 2} | allowed

    def after_outgrowing(self, call: Call) -> None:
        """The batch is measured again as it is now, and then runs in any case."""
        self._outgrown.append(call)
        self._is_unguarded = True
        self.forget()

    def shrink(self, layout: Layout, failed: range, fewest_rows: int, tighten: Callable[[], bool]) -> bool:
        """After ``failed`` has run out of memory. Says whether another try has a chance."""
        self._shortages.append(failed)
        tries, stays_whole = self._shortages.count(failed), fewest_rows >= layout.count
        rows_in_a_slice = math.ceil(self._share(layout) * layout.count)
        # A first failure may be a passing shortage.
        if len(failed) < 2 * fewest_rows and (stays_whole or tries > 1) and tighten():
            self._shortages.clear()
        elif stays_whole and self.sliced is not None and rows_in_a_slice > 1:
            self.sizer.limit.lower(rows_in_a_slice, layout.shape().extent)
            self._shortages.clear()
        elif len(failed) < 2 * fewest_rows and tries >= TRIES_AT_SMALLEST:
            return False
        elif not stays_whole:
            self.sizer.limit.lower(len(failed), layout.shape(failed).extent)
        return True

    def after_batch(self, layout: Layout) -> None:
        self._shortages.clear()
        self._is_unguarded = False
        if self.sliced is not None:
            self.sliced.is_guessing = False
        self.sizer.limit.after_batch(layout.shape().cells)

    def _share(self, layout: Layout) -> float:
        """Of the batch's rows, that has not run out of memory lately."""
        return min(1.0, self.sizer.limit.cells / layout.shape().cells)
