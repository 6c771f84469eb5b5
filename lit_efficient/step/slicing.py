"""What a step needs to know of gradient caching, and how much memory it leaves to the slices of a whole batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from lit_efficient.step.check import GradientCheck, Replay
from lit_efficient.step.layout import Layout
from lit_efficient.step.sampling import shrinking, unlike_rows
from lit_efficient.trials.budget import Budget
from lit_efficient.trials.estimator import MemoryEstimator, Sample
from lit_efficient.trials.meter import Shape
from lit_efficient.trials.steps import StepTrials
from lit_efficient.trials.trial import CommunicatesError
from lit_efficient.trials.workload import Workload

_SHARES_TO_TRY = (0.4, 0.1, 0.0)
# A slice is predicted from one row, whose backward can be a little leaner than that of several.
_SHARE_OF_SPARE_ROOM = 0.9


@dataclass(frozen=True)
class SliceBudget:
    room: float
    """The bytes for the activations of a slice, and of the slices that are kept."""
    keeps: bool = True
    share: float = 1.0
    """The most of a layer's rows in one slice."""


class Slicer(ABC):
    is_asked: bool
    """Whether the user has listed it. It then takes the place of micro-batches."""
    is_confirmed = False
    room_for_checks = math.inf
    largest_slice = 0.0
    """The predicted bytes, in the last step; 0 if no layer ran in slices."""
    could_be_smaller = False

    @abstractmethod
    def within(self, budget: SliceBudget | None) -> AbstractContextManager[None]:
        """Steps inside run their layers in slices; without a ``budget`` they do not."""

    @abstractmethod
    def switch_off(self, reason: str) -> None: ...

    @abstractmethod
    def outcome(self) -> str:
        """What the last step did, or why it could do nothing."""


@dataclass(frozen=True)
class _Measured:
    shape: Shape
    peak: float
    slice_room: float
    estimator: MemoryEstimator

    def peak_of(self, shape: Shape) -> float:
        """Outside the layers, a loss may compare each row with every other."""
        rows, longer = max(1.0, shape.rows / self.shape.rows), max(1.0, shape.times_as_long_as(self.shape))
        return self.peak * max((rows * longer) ** 2, shape.tokens / self.shape.tokens)


class SlicedMemory:
    """A trial of the whole batch in small slices shows what the step needs at least. Slices get the rest."""

    def __init__(self, slicer: Slicer, budget: Budget) -> None:
        self.slicer, self._budget = slicer, budget
        self._measured: list[_Measured] = []
        self._too_large: dict[Shape, float] = {}
        self.is_guessing = False
        """For a batch on which the trial fails, as one that the step skips. It gets small slices."""

    def peak(
        self,
        layout: Layout,
        trials: StepTrials | None,
        check: GradientCheck | None,
        room: float,
        most: float | None = None,
    ) -> float:
        """The least bytes of activations; infinite if a trial does not stay within ``most``, or else ``room``."""
        shape, most = layout.shape(), room if most is None else most
        self.slicer.room_for_checks = room / 2
        is_known = any(each.shape == shape and not each.slice_room for each in self._measured)
        if trials is not None and self.least(shape) > room and not is_known and most > self._too_large.get(shape, 0):
            if check is not None:
                self._confirm(layout, check)
            for share in _SHARES_TO_TRY if most <= room else _SHARES_TO_TRY[-1:]:
                if self._measure(layout, trials, share * room, most):
                    break
                if not (share and self.slicer.could_be_smaller):
                    self._too_large[shape] = most
                    break
        return self.least(shape)

    def slice_budget(self, shape: Shape, room: float) -> SliceBudget:
        best = min(self._measured, key=lambda each: each.peak_of(shape), default=None)
        spare = -math.inf if best is None else _SHARE_OF_SPARE_ROOM * (room - best.peak_of(shape))
        if best is None or spare < 0:
            return SliceBudget(_SHARES_TO_TRY[1] * room * self.is_guessing, keeps=False)
        # The trial's packed slices took less than was predicted for them, and larger ones may have no padding.
        return SliceBudget(max(best.slice_room, spare) if shape.lengths else best.slice_room + spare)

    def most_work(self, shape: Shape) -> Workload | None:
        best = min(self._measured, key=lambda each: each.peak_of(shape), default=None)
        return None if best is None else best.estimator.most_work(shape)

    def _confirm(self, layout: Layout, check: GradientCheck) -> None:
        """Layers check themselves. The step as a whole shows what they leave elsewhere, as in a global list."""
        if not self.slicer.is_confirmed and layout.count > 1:
            self.slicer.is_confirmed = True
            with suppress(CommunicatesError):
                self._compare(layout, check)

    def _compare(self, layout: Layout, check: GradientCheck) -> None:
        for sample in shrinking(layout, unlike_rows(layout, min(3, layout.count), 0.6)):
            sample.packing = None
            with self.slicer.within(None):
                plain = check.reference(sample)
            with self.slicer.within(SliceBudget(0)):
                sliced = check.replay(sample) if isinstance(plain, Replay) else plain
            if isinstance(plain, Replay) and isinstance(sliced, Replay):
                with self.slicer.within(None):
                    result = check.compare_all(sliced, plain, lambda value: value)
                if not result.passed:
                    self.slicer.switch_off(f"in slices {result}")
                return

    def least(self, shape: Shape) -> float:
        return min((each.peak_of(shape) for each in self._measured), default=math.inf) if not self.is_guessing else 0.0

    def _measure(self, layout: Layout, trials: StepTrials, slice_room: float, most: float) -> bool:
        estimator, whole = MemoryEstimator(self._budget), layout.for_trial(range(layout.count))
        sample = Sample(
            whole.shape, partial(self._in_slices, whole, SliceBudget(slice_room, keeps=False)), is_alone=True
        )
        with_optimizer = trials.trains and not self._budget.knows_optimizer
        if (failure := estimator.measure(sample, trials, most, with_optimizer=with_optimizer)) is not None:
            self.is_guessing = not failure.out_of_memory
            return self.is_guessing
        if not self.slicer.largest_slice:  # nothing ran in slices, so this is the plain step
            self._too_large[whole.shape] = math.inf
            return True
        used = min(slice_room, self.slicer.largest_slice)
        self._measured.append(_Measured(whole.shape, max(1.0, estimator.model.measured[whole.shape]), used, estimator))
        return True

    @contextmanager
    def _in_slices(self, whole: Sample, budget: SliceBudget) -> Iterator[Any]:
        with self.slicer.within(budget), whole.make() as batch:
            yield batch
