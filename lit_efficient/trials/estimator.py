"""Keeps a memory model true, with trials on micro-batches that are known to fit or are stopped in time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from lit_efficient.trials.budget import Budget
from lit_efficient.trials.memory_model import MemoryModel
from lit_efficient.trials.meter import Shape
from lit_efficient.trials.steps import Failure, MakeBatch, StepTrials, attempt
from lit_efficient.trials.workload import Workload

_MOST_MEASUREMENTS = 16
# A prediction from a short row runs high, so one up to this many times the room is still put to the test.
_WORTH_A_TRIAL = 1.5


@dataclass(frozen=True)
class Sample:
    """Rows for a trial."""

    shape: Shape
    make: MakeBatch
    is_all: bool = False
    """The whole of a batch that is no single row."""
    is_alone: bool = False
    """Measured as its batch's only call. That matters for slices, whose gradients are summed before they are stored."""


class MemoryEstimator:
    """For one step with one set of techniques and trained weights."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.model = budget, MemoryModel()
        self.trials_left = _MOST_MEASUREMENTS
        self._too_large: dict[Shape, float] = {}
        self._workloads: list[tuple[Shape, Workload]] = []
        self._sparse_per_cell = self._kept_per_cell = 0.0

    @property
    def has_measured(self) -> bool:
        return bool(self.model.measured)

    @property
    def has_stopped(self) -> bool:
        return bool(self._too_large)

    def peak(self, shape: Shape) -> float:
        """The bytes of activations; infinite while nothing has been measured."""
        return self.model.peak(shape) if self.has_measured else math.inf

    def most_work(self, shape: Shape) -> Workload | None:
        """What ``peak`` holds for: the calls that every trial made, with inputs grown as the batch has."""
        bounds = [
            {
                call: values * max(1, shape.rows / known.rows) * max(1, shape.times_as_long_as(known))
                for call, values in seen.items()
            }
            for known, seen in self._workloads
        ]
        calls = set.intersection(*map(set, bounds)) if bounds else None
        return None if calls is None else {call: min(bound[call] for bound in bounds) for call in calls}

    def growing_bytes(self, batch: Shape) -> float:
        """What grows with the whole batch however it is split: sparse gradients, or the outputs of evaluation.

        Twice their size, since joining or adding them makes a new tensor.
        """
        return 2 * (self._sparse_per_cell + self._kept_per_cell) * batch.cells

    def measure(
        self, sample: Sample, trials: StepTrials, most: float = math.inf, *, with_optimizer: bool = False
    ) -> Failure | None:
        """The trial is stopped at ``most`` bytes."""
        if most <= self._too_large.get(sample.shape, 0):
            return Failure.stopped()
        self.trials_left -= 1
        leeway = self.budget.leeway if most <= self.budget.limit.most else math.inf
        outcome = attempt(
            lambda: trials.measure(sample.make, sample.shape, with_optimizer, most, leeway, is_alone=sample.is_alone)
        )
        if isinstance(outcome, Failure):
            if outcome.out_of_memory and not outcome.is_real_shortage:
                self._too_large[sample.shape] = most
            return outcome
        self.budget.learn(outcome)
        self._workloads.append((sample.shape, outcome.workload))
        self.model.add(sample.shape, outcome.timeline, outcome.chunk_growth)
        self._sparse_per_cell = outcome.sparse_gradients / sample.shape.cells
        self._kept_per_cell = outcome.kept / sample.shape.cells
        return None

    def start(
        self,
        samples: Iterable[Sample],
        trials: StepTrials,
        most: float,
        *,
        with_optimizer: bool,
        is_first: bool = False,
    ) -> Failure | None:
        """Measure the first of ``samples`` that runs. A real shortage may pass, so those go on to the next too.

        Before any other trial, a few rows are measured whatever they take, so that an error can give their need.
        """
        failure = None
        for sample in samples:
            failure = self.measure(
                sample, trials, math.inf if is_first and not sample.is_all else most, with_optimizer=with_optimizer
            )
            if failure is None or (failure.out_of_memory and not failure.is_real_shortage):
                break
        return failure

    def sharpened(self, sample: Sample, trials: StepTrials | None, room: float, most: float) -> float:
        """The peak of ``sample``, which is measured if it is predicted not to fit in ``room`` and yet may."""
        shape = sample.shape
        if self.has_measured and self.peak(shape) > room and shape not in self.model.measured:
            hope = self.model.peak(shape, hopeful=True)
            if hope > _WORTH_A_TRIAL * most:
                return hope
            if trials is not None and self.trials_left > 0:
                self.measure(sample, trials, most)
        return self.peak(shape)
