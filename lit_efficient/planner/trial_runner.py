"""Measures the memory and time of combinations of techniques on one batch."""

import math
from dataclasses import replace
from functools import partial

from lit_efficient.core.technique import Run, Technique
from lit_efficient.planner import optimizers
from lit_efficient.planner.slots import TechniqueSlots
from lit_efficient.planner.switches import Switches
from lit_efficient.step.layout import Layout
from lit_efficient.step.planner import StepPlanner
from lit_efficient.step.sampling import first_samples, longest_rows
from lit_efficient.step.slicing import SlicedMemory
from lit_efficient.techniques.compiling.callback import Compile
from lit_efficient.trials.estimator import MemoryEstimator, Sample
from lit_efficient.trials.footprint import Footprint
from lit_efficient.trials.steps import Failure, Step, StepTrials, attempt

# On a CPU a step's time goes by its tokens, so of a whole batch a share with about this many multiplications is timed.
_WORK_TO_TIME = 1e10
_FEWEST_TIMED_TOKENS, _FEWEST_TIMED_IMAGES = 256, 8


class TrialError(Exception):
    """A combination does not work on this model."""


class TrialRunner:
    """Every trial of memory is stopped at the room that the limit leaves, and only what fits is timed."""

    def __init__(self, run: Run, planner: StepPlanner, slots: TechniqueSlots, layout: Layout, step: Step) -> None:
        self.run, self.planner, self.slots = run, planner, slots
        self.layout, self.step, self.budget = layout, step, planner.budget
        self.trials = StepTrials(run.trainer, run.module, step)
        self.optimizer = slots.setup.optimizer
        """The one that is really in place."""
        self.shortage: str | None = None
        """The last allocation that really failed."""
        self.times_a_share = False
        """Whether memory holds nothing back, so that all combinations can be timed on the same few rows."""
        self._estimators: dict[Switches, MemoryEstimator] = {}
        self._in_slices: dict[Switches, SlicedMemory] = {}
        self._idle: dict[Switches, dict[type[Technique], str | None]] = {}

    @property
    def fewest_rows(self) -> int:
        return self.planner.fewest_rows(self.layout)

    @property
    def may_slice(self) -> bool:
        return self.planner.stays_whole and self.planner.fitter.slicer is not None

    def expect_optimizer(self, name: str | None) -> None:
        """``name`` is in place now. The next trial that has room for its state measures it."""
        self.optimizer = name
        self.budget.expect_optimizer(optimizers.state_bytes(self.run, name))

    def forget_measurements(self) -> None:
        self._estimators.clear()
        self._in_slices.clear()

    def need(self, setup: Switches, rows: int, *, at_any_cost: bool = False) -> Footprint:
        """The peak with the longest ``rows``; for 0, of a first sample. ``at_any_cost`` ignores the user's limit."""
        estimator, sample = self._estimator(setup, at_any_cost), self._longest(rows)
        if setup.sliced and rows:
            self.slots.use(setup)
            most, check = self.budget.spare() if at_any_cost else None, self.planner.check(self.step)
            return self._footprint(
                setup, self._sliced(setup).peak(self.layout, self.trials, check, self.room(setup), most)
            )
        if not estimator.has_measured or not rows:
            return self._footprint(setup, min(estimator.model.measured.values(), default=math.inf))
        if estimator.peak(sample.shape) > self.room(setup):
            self.slots.use(setup)
        most = self.budget.spare() if at_any_cost else self.room(setup)
        return self._footprint(setup, estimator.sharpened(sample, self.trials, self.room(setup), most))

    def fits(self, setup: Switches, rows: int) -> bool:
        return self.need(setup, rows).total <= self.budget.limit.usable

    def has_room_for(self, setup: Switches, sample: Sample) -> bool:
        """By prediction alone."""
        return self._estimator(setup).peak(sample.shape) <= self.room(setup)

    def why_idle(self, kind: type[Technique], setup: Switches) -> str | None:
        """Why ``kind`` does nothing in ``setup``, if a trial has shown that."""
        self._estimator(setup)
        return self._idle.get(_for_memory(setup), {}).get(kind)

    def room(self, setup: Switches) -> float:
        """The bytes for activations."""
        return self.budget.room + self.saving(setup.optimizer)

    def saving(self, optimizer: str | None) -> float:
        if optimizer == self.optimizer:
            return 0
        return self.budget.fixed.optimizer - optimizers.state_bytes(self.run, optimizer)

    def micro_batches(self, setup: Switches, *, by_memory: bool = True) -> tuple[range, ...]:
        """Those that the batch would run in."""
        layout, sizer, estimator = self.layout, self.planner.sizer, self._estimator(setup)
        if self.planner.stays_whole or sizer is None:
            return (range(layout.count),)
        if by_memory and estimator.peak(layout.shape()) > self.room(setup):
            self.slots.use(setup)
        room = self.room(setup) if by_memory else math.inf
        return sizer.divide(layout, estimator, room, self.fewest_rows, self.trials)

    def is_held_back(self, setup: Switches) -> bool:
        """Whether more memory could make it faster."""
        return bool(setup.fraction) or self.micro_batches(setup) != self.micro_batches(setup, by_memory=False)

    def peak(self, setup: Switches) -> Footprint:
        """Of the batch in its micro-batches."""
        shapes = map(self.layout.shape, self.micro_batches(setup))
        return self._footprint(setup, max(map(self._estimator(setup).peak, shapes)))

    def timed_rows(self, setup: Switches, fewer: int = 0) -> Sample:
        rows, whole = max(self.micro_batches(setup), key=len), self.layout.shape()
        if self.times_a_share and self.run.trainer.strategy.root_device.type == "cpu":
            weights = sum(weight.numel() for weight in self.run.module.parameters())
            tokens = max(_WORK_TO_TIME / weights, _FEWEST_TIMED_TOKENS)
            rows = rows[
                : max(
                    self.fewest_rows,
                    1 if whole.widths else _FEWEST_TIMED_IMAGES,
                    math.ceil(whole.rows * tokens / whole.tokens),
                )
            ]
        return self.layout.for_trial(rows[: len(rows) - fewer])

    def seconds(self, setup: Switches, fewer: int = 0) -> float:
        """Of the batch's forward and backward, from those of its largest micro-batch."""
        sample, count = self.timed_rows(setup, fewer), len(self.micro_batches(setup))
        if self.slots.use(setup):  # a technique checks itself in its first step
            self._time(next(first_samples(self.layout)), setup.without(Compile), alone=False)
        return self._time(sample, setup, alone=count == 1) * self.layout.shape().tokens / sample.shape.tokens

    def seconds_of_an_update(self, setup: Switches) -> float:
        """For each batch."""
        self.slots.use(setup)
        outcome = attempt(partial(self.trials.time_optimizer, next(first_samples(self.layout)).make))
        return 0.0 if isinstance(outcome, Failure) else outcome / self.run.trainer.accumulate_grad_batches

    def hand_over(self, setup: Switches) -> None:
        """Switch to ``setup``, and give the step's planner what is known of its memory."""
        estimator = self._estimator(setup)
        self.slots.use(setup)
        if not self.budget.knows_optimizer:
            self._start(setup, estimator, self.room(setup))
        if self.planner.measures and (estimator.has_measured or setup.sliced):
            fitter = self.planner.fitter
            fitter.estimator, fitter.sliced = estimator, self._sliced(setup) if fitter.slicer else None

    def take_over(self) -> None:
        """What the step's planner knows of the setup that is in place."""
        fitter, key = self.planner.fitter, _for_memory(self.slots.setup)
        if fitter.sliced is not None:
            self._in_slices[key] = fitter.sliced

    def _sliced(self, setup: Switches) -> SlicedMemory:
        assert self.planner.fitter.slicer is not None
        return self._in_slices.setdefault(_for_memory(setup), SlicedMemory(self.planner.fitter.slicer, self.budget))

    def _longest(self, rows: int) -> Sample:
        return self.layout.for_trial(longest_rows(self.layout, max(rows, 1)))

    def _footprint(self, setup: Switches, activations: float) -> Footprint:
        if setup.optimizer == self.optimizer:
            return self.budget.need(activations)
        state = optimizers.state_bytes(self.run, setup.optimizer)
        return replace(self.budget.fixed, optimizer=state, activations=activations)

    def _estimator(self, setup: Switches, at_any_cost: bool = False) -> MemoryEstimator:
        """With at least a first sample measured, if that fits."""
        estimator = self._estimators.setdefault(_for_memory(setup), MemoryEstimator(self.budget))
        if not estimator.has_measured:
            self._start(setup, estimator, self.budget.spare() if at_any_cost else self.room(setup))
        return estimator

    def _start(self, setup: Switches, estimator: MemoryEstimator, most: float) -> None:
        self.slots.use(setup)
        with_optimizer = not self.budget.knows_optimizer and setup.optimizer == self.optimizer and self.budget.room > 0
        failure = estimator.start(first_samples(self.layout), self.trials, most, with_optimizer=with_optimizer)
        if failure is None:
            self._idle[_for_memory(setup)] = {kind: self.slots.why_idle(kind) for kind in setup.arguments()}
        elif not failure.out_of_memory:
            raise TrialError(failure.summary)
        elif failure.is_real_shortage:
            self.shortage = failure.summary

    def _time(self, sample: Sample, setup: Switches, *, alone: bool) -> float:
        outcome = attempt(partial(self.trials.time, sample.make, alone=alone, compiled=not setup.is_eager))
        if isinstance(outcome, Failure):
            raise TrialError(outcome.summary)
        return outcome


def _for_memory(setup: Switches) -> Switches:
    return replace(setup.without(Compile), sliced=False, cudnn_benchmark=False, optimizer=None)
